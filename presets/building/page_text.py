"""Names and macros for what the chat page stores and shows, just as its prompts have them."""

from tapster.presets.building.character import describe
from tapster.presets.building.lore import try_entries
from tapster.presets.building.selection import page_scene, with_chats_own
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files.cards import Card
from tapster.presets.files.library import Library

# How much of a story is searched for the keys of lore.
_SCANNED_CHARACTERS = 2000


def names(library: Library, setup: ChatSetup) -> dict[str, str]:
    scene, _ = page_scene(library, setup)
    return {"char": scene.char, "user": scene.user}


def expand_message(library: Library, setup: ChatSetup, text: str) -> tuple[str, dict[str, str]]:
    """A greeting or a typed message with its macros expanded, and the chat's variables after it."""
    scene, preset = page_scene(library, setup)
    describe(scene, preset, preset.card or Card())
    # What the card's own texts set counts once, when a prompt is built.
    scene.variables = dict(setup.variables)
    return scene.expand(text), scene.variables


def story_memory(library: Library, setup: ChatSetup, memory: str, story: str) -> str:
    """What stays at the top of a story: its memory, the persona, and the lore that it calls up."""
    scene, preset = page_scene(library, setup)
    lore = with_chats_own(preset, setup, library).lore
    entries = [entry.model_copy(update={"uid": str(n)}) for n, entry in enumerate(lore)]
    verdicts = try_entries(entries, story[-_SCANNED_CHARACTERS:], scene.names) if entries else []
    fired = sorted((entries[int(v.uid)] for v in verdicts if v.fires), key=lambda e: e.order)
    texts = map(scene.expand, (memory, setup.persona, *(entry.content for entry in fired)))
    return "".join(f"{text}\n\n" for text in texts if text)
