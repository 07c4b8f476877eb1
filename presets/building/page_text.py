"""Names and macros for what the chat page stores and shows, just as its prompts have them."""

from tapster.presets.building.character import describe
from tapster.presets.building.selection import page_scene
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files.cards import Card
from tapster.presets.files.library import Library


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
