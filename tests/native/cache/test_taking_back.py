"""What a person edits or deletes leaves no trace in a reply, nor on the disk."""

import os
import time

import pytest

from tapster.native.cache.disk.file_names import delete_expired, folder_size
from tapster.native.cache.planning.chooser import EDITED
from tests.native.fidelity.test_audit import probe
from tests.support.chats import NOISE, distance_from_cold
from tests.support.frontend import Frontend
from tests.support.prose import prose, reworded
from tests.support.tiny_models import KINDS

SPLICING = [kind for kind in KINDS if kind not in ("recurrent", "absolute")]


class Chat(Frontend):
    """Its context is full, so every turn drops the oldest two messages."""

    def __init__(self, engine):
        super().__init__(card=prose("card", 3))
        self.engine, self.count = engine, 0
        roles = (self.format.user, self.format.reply)
        self.history = [roles[n % 2].format(prose(("old", n))) for n in range(14)]
        # Random weights say nothing in the self-check.
        probe(engine.audit)
        self.turn()

    def turn(self, **fields):
        self.count += 1
        del self.history[:2]
        said = prose(("reply", self.count))
        prompt = self.send(prose(("question", self.count)))
        reply = self.engine.complete(prompt, forced=[*said.encode(), 32], **fields)
        self.keep(said)
        return reply


def edit(chat, at):
    chat.history[at] = reworded(chat.history[at])


def delete(chat, at):
    del chat.history[at]


def edit_the_card(chat, _):
    chat.card = reworded(chat.card)


CHANGES = [(edit, 2), (edit, 8), (edit, -2), (edit, -1), (delete, 3), (delete, -2), (delete, -1)]


@pytest.mark.parametrize(
    "kind",
    [kind if kind == "llama" else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS],
)
@pytest.mark.parametrize("pauses", [False, True])
def test_the_reply_after_an_edit_at_any_depth_equals_cold(rig, kind, pauses):
    chat, cold = Chat(rig(kind)), rig(kind)
    for change, at in [*CHANGES, (edit_the_card, 0)]:
        routine = chat.turn()
        if pauses:
            chat.engine.heal()
        change(chat, at)

        reply = chat.turn()

        assert kind not in SPLICING or routine.usage.moved_tokens > 500
        assert reply.usage.moved_tokens == 0
        assert distance_from_cold(reply, cold) < NOISE


def test_the_mode_splice_splices_an_edit_and_auto_takes_none_of_those_cells(rig):
    chat = Chat(rig())
    edit(chat, 4)

    insisted, later = chat.turn(cache_mode="splice"), chat.turn()

    assert insisted.usage.moved_tokens > 500 and "edited" in {
        c.kind for c in insisted.usage.changes
    }
    assert distance_from_cold(later, rig()) < NOISE
    assert chat.turn().usage.moved_tokens > 500


@pytest.mark.parametrize("restarts", [False, True])
def test_no_older_version_brings_the_old_words_back(rig, tmp_path, restarts):
    """Two engines hear the same, but for the words that are edited away."""
    last = []
    for secret in ("apple", "grape"):
        folder = tmp_path / secret
        chat = Chat(rig(folder=folder))
        kept = chat.history[6]
        chat.history[6] = reworded(kept, secret)
        # Its old version is the only one with this lore, and so the best when that comes back.
        card, lore = chat.card, f"{chat.card}\n{prose('lore', 4)}"
        chat.card = lore
        chat.turn()
        if restarts:
            chat.engine.write_to_disk()
            chat.engine.close()
            chat.engine = rig(folder=folder)
        chat.card, chat.history[4] = card, kept
        assert chat.turn().usage.no_splice_reason == EDITED
        chat.turn()
        chat.card = lore
        last.append(chat.turn())

    assert last[0].usage.moved_tokens > 500
    assert abs(last[0].logprobs - last[1].logprobs).max() < NOISE / 10


@pytest.mark.parametrize("shape", ["{}\n{}", "<|im_start|>system\n{}<|im_end|>\n{}", "{} {}"])
def test_two_callers_whose_prompts_differ_in_a_secret_share_no_moved_cell(rig, shape):
    engine, text = rig(), prose("text", 20).replace(".", "," if " " in shape else ".")
    for secret in ("apple", "grape", "lemon", "peach"):
        reply = engine.complete(shape.format(f"The secret word is {secret}", text), 3)

        assert distance_from_cold(reply, rig()) < NOISE


def test_a_sender_that_knows_of_an_edit_needs_no_guess(rig):
    chat = Chat(rig())
    chat.turn()
    # From outside, it looks as if one more old message had dropped out.
    del chat.history[0]
    chat.engine.forget("", keeps_prefix=True)

    reply = chat.turn()

    assert reply.usage.exact_tokens > 100 and reply.usage.no_splice_reason in (None, EDITED)
    assert distance_from_cold(reply, rig()) < NOISE
    assert not any(entry.is_retracted for entry in chat.engine.cache.store.entries)
    assert chat.turn().usage.moved_tokens > 500


def test_a_sender_that_knows_its_texts_needs_no_guess(rig):
    chat, lore = Chat(rig()), prose("lore")
    chat.card += f"\n{lore}"
    assert chat.turn(edition=(1, 1)).usage.moved_tokens > 500
    assert chat.turn(edition=(2, 7)).usage.moved_tokens > 500
    chat.card = chat.card.removesuffix(lore)

    assert chat.turn(edition=(1, 2)).usage.no_splice_reason == EDITED


@pytest.mark.parametrize("kind", ["llama", "m-rope", "sliding-window", "hybrid"])
def test_no_file_keeps_a_cell_of_text_that_was_taken_back(rig, tmp_path, kind):
    """A cell's values at the first layer stand for its token as well as the text does."""
    chat = Chat(rig(kind, folder=tmp_path, flash_attn="on"))
    prompt = chat.send("~" * 30)
    chat.engine.complete(prompt)
    chat.engine.write_to_disk()
    other = rig(kind, flash_attn="on")
    other.complete("~" * 60)
    other.save()
    blocks = [block.load().data.tobytes() for block in other.cache.store.entries[-1].blocks]
    marks = {
        b[n : n + 32] for b in blocks for n in range(len(b) - 32) if b.count(b[n : n + 32]) > 25
    }
    marks = {mark for mark in marks if len(set(mark)) > 20}

    def found():
        files = [file.read_bytes() for file in tmp_path.iterdir()]
        return any(mark in file for mark in marks for file in files)

    was_found = found()
    chat.engine.forget("", keeps_prefix=True)
    chat.engine.complete(prompt.replace("~" * 30, "Never mind."))
    chat.engine.write_to_disk()
    chat.engine.close()

    assert list(tmp_path.glob("*.kv")) and not found()
    # A hybrid's first layer is recurrent, so no later one has the same values twice.
    assert was_found or kind == "hybrid"


def test_a_request_that_may_not_be_stored_never_reaches_the_disk(rig, tmp_path):
    engine = rig(cache={"ram_mib": 0.5}, folder=tmp_path)
    for name in "abcd":
        engine.complete(prose(name, 30), may_be_stored=False)
        engine.heal()
    engine.write_to_disk()
    engine.close()

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("heals", [False, True])
def test_fifty_turns_take_little_more_disk_than_the_chats_cells(rig, tmp_path, heals):
    chat = Chat(engine := rig(folder=tmp_path))
    card = chat.card
    for number in range(50):
        chat.card = f"{card}\n{prose(('lore', number % 7), number % 7 * 2)}"
        chat.turn()
        if heals:
            engine.heal()
        engine.write_to_disk()
    cells = engine.context.saved_size(engine.cache.store.residents[-1].sequence)
    engine.close()

    assert len(list(tmp_path.glob("*.kv"))) == 1
    assert cells < folder_size(tmp_path) < 1.1 * cells


def test_a_chat_that_grows_writes_only_its_new_blocks_even_after_a_restart(rig, tmp_path):
    seen = []
    for sentences in (20, 24):
        engine = rig(folder=tmp_path)
        engine.complete(prose("story", sentences))
        engine.write_to_disk()
        engine.close()
        seen.append({file.name for file in tmp_path.glob("*.cells")})

    assert len(seen[0]) == 3 and seen[0] < seen[1] and len(seen[1]) == 4


@pytest.mark.parametrize(("days", "is_kept"), [(6.9, True), (7.1, False)])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_files_expire_after_a_week_unused(rig, tmp_path, days, is_kept, is_loaded):
    engine = rig(folder=tmp_path)
    engine.complete(prose("story", 20))
    engine.write_to_disk()
    engine.close()
    for file in tmp_path.iterdir():
        os.utime(file, (time.time() - days * 86_400,) * 2)

    rig(folder=tmp_path) if is_loaded else delete_expired(tmp_path)

    assert len(list(tmp_path.iterdir())) == (4 if is_kept else 0)


def test_a_reply_that_is_quoted_above_the_chat_is_not_moved_there(rig):
    """Its run comes first in the prompt, although it is the last in the version that has it."""
    chat = Chat(rig())
    quoted = prose("quoted", 4)
    chat.engine.complete(chat.send("Go on."), forced=[*quoted.encode(), 32])
    chat.card += f"\n{quoted}"

    reply = chat.engine.complete(
        "".join([chat.send("Go on.").rpartition(chat.history.pop())[0], chat.format.cue])
    )

    assert reply.usage.moved_tokens > 500
    assert min(start for start, _ in reply.usage.moved_spans) > len(chat.card)
