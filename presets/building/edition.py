"""Sums up the texts that the page puts around a chat, so that the cache need not guess at edits."""

from zlib import crc32

from tapster.native.request import Edition
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files.library import Preset


def edition_of(setup: ChatSetup, preset: Preset | None) -> Edition:
    texts = [setup.user, setup.persona, setup.system, setup.note.text if setup.note else ""]
    if preset:
        character = preset.character
        texts += [character.note.text, character.persona, character.post_history]
        texts += [preset.card.model_dump_json() if preset.card else ""]
        texts += [entry.content for entry in preset.lore]
    speaker, digest = (
        crc32(t.encode(errors="replace")) for t in (setup.character, "\0".join(texts))
    )
    return Edition(speaker, digest)
