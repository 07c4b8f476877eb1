"""Who changed a prompt: the frontend or a person? Each case runs in every prompt format."""

import json
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.traces import BUILT_IN, read_trace, trace_names
from tapster.native.cache.planning.changes.outline import Outliner
from tapster.native.cache.planning.changes.review import Review, Sender, Version
from tapster.native.events import EDITS
from tests.support.frontend import FORMATS, Format
from tests.support.fuzzing import tries
from tests.support.prose import prose, reworded
from tests.support.sillytavern import installed

# One token for each byte.
FULL = Sender(limit=1000)


class Judge:
    """Keeps every version that it has been sent, as the cache does."""

    def __init__(self, endings=("<|im_end|>",), sender=FULL):
        spellings = [bytes([n]) for n in range(256)] + [each.encode() for each in endings]
        self._outliner = Outliner(spellings.__getitem__, range(256, len(spellings)))
        self.versions, self.sender = [], sender

    def _outline(self, prompt, reply=""):
        tokens = np.frombuffer((prompt + reply).encode(), np.uint8).astype(np.int32)
        return self._outliner.outline(tokens, len(prompt.encode()))

    def send(self, prompt, reply=""):
        self.review = Review(self._outline(prompt), self.versions, self.sender)
        moved_from = [(self.review.previous, 2**30)] if self.review.previous else []
        kinds = {change.kind for change in self.review.changes}
        lineage = self.review.lineage(moved_from if kinds.isdisjoint(EDITS) else [])
        self.versions = [Version(self._outline(prompt, reply), lineage), *self.versions]
        return kinds

    def may_move(self, version, text):
        """Whether the last prompt may be given that version's cells from this text on."""
        line = next(line for line in version.outline.lines if text in line.text)
        first = self.review.first_change(version, EDITS)
        return not self.review.is_tainted(version) and (first is None or first > line.start)


@dataclass
class Chat:
    format: Format
    speaker: str = "Maren"
    card: list[str] = field(default_factory=lambda: [prose(("card", n)) for n in range(3)])
    lore: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    history: list[list[str]] = field(default_factory=list)
    depth: int = 3
    said: int = 0

    def __post_init__(self):
        self.judge = Judge(self.format.endings)
        self.history = [[role, prose((role, n))] for n in range(5) for role in ("user", "reply")]
        self.turn()

    def prompt(self):
        head = "\n".join([f"Write the next reply of {self.speaker}.", *self.lore, *self.card])
        messages = [getattr(self.format, role).format(text) for role, text in self.history]
        at = len(messages) - self.depth
        messages[at:at] = map(self.format.system.format, self.notes)
        return self.format.system.format(head) + "".join(messages) + self.format.cue

    def swipe(self):
        self.said += 1
        reply = prose(("new reply", self.said), 3)
        is_thinking = self.format.cue.endswith("<think>\n")
        kinds = self.judge.send(self.prompt(), "Let me see.</think>\n" * is_thinking + reply)
        self.history.append(["reply", reply])
        return kinds - {"tidied"}

    def regenerate(self):
        self.history.pop()
        return self.swipe()

    def turn(self):
        self.history.append(["user", prose(("new question", self.said))])
        return self.swipe()

    def turns(self, count):
        return set().union(*(self.turn() for _ in range(count)))


@pytest.fixture(params=FORMATS)
def chat(request):
    return Chat(FORMATS[request.param])


def is_edit(kinds):
    return not kinds.isdisjoint(EDITS)


def test_a_chat_that_grows_and_is_swiped_has_no_changes(chat):
    assert chat.turns(2) | chat.regenerate() | chat.regenerate() | chat.turn() == set()


def test_going_back_to_an_earlier_swipe_is_no_edit(chat):
    first = chat.history[-1]
    chat.regenerate()
    chat.history[-1] = first

    assert chat.turn() == set()


@pytest.mark.parametrize("count", [1, 2, 5])
def test_old_messages_drop_out(chat, count):
    del chat.history[:count]

    assert chat.turn() == {"dropped"}


def test_the_oldest_message_does_not_drop_out_of_a_context_that_has_room(chat):
    chat.judge.sender = Sender(limit=20_000)
    del chat.history[0]

    assert chat.turn() == {"deleted"}


def test_the_oldest_message_does_not_drop_out_for_a_swipe(chat):
    del chat.history[0]

    assert chat.regenerate() == {"deleted"}


def test_a_frontend_that_keeps_the_greeting_on_top_is_learned(chat):
    def drop():
        del chat.history[1:3]
        return chat.turn()

    assert [drop() for _ in range(4)] == [{"deleted"}] * 2 + [{"dropped"}] * 2


def test_lore_comes_and_goes(chat):
    seen = []
    for lore in (["mill"], ["mill", "weir"], ["fair"], [], ["mill"]):
        chat.lore = list(map(prose, lore))
        seen.append(chat.turn())

    assert seen == [{"entered"}, {"entered"}, {"entered", "left"}, {"left"}, {"entered"}]


def test_lore_that_is_written_to_one_pattern_comes_and_goes_and_is_edited():
    chat, chance = Chat(FORMATS["chatml"]), random.Random(0)
    entries = [
        f"Name: {name}\nGender: {'fe' * (n % 2)}male\nAge: {20 + n}\nHair: long {name}\n{prose(name)}"
        for n, name in enumerate(["Bram", "Tilda", "Corwin", "Hanne", "Pell", "Edda"])
    ]
    for _ in range(30):
        chat.lore = sorted(chance.sample(entries, chance.randrange(3)))
        assert not is_edit(chat.turn())
    chat.lore = entries[:1]
    chat.turn()
    chat.lore = [entries[0].replace("Age: 20", "Age: 70")]
    assert is_edit(chat.turn())
    chat.lore = []
    chat.turn()
    chat.lore = [entries[1].replace("long", "long wet")]
    assert is_edit(chat.turn())


def test_lore_comes_and_goes_among_the_last_messages(chat):
    seen = []
    for lore in (["mill"], ["weir"], [], ["mill"]):
        chat.notes = list(map(prose, lore))
        seen.append(chat.turn())

    assert seen == [{"entered"}, {"entered", "left"}, {"left"}, {"entered"}]


@pytest.mark.parametrize("depth", [0, 1, 2, 4])
@pytest.mark.parametrize("form", FORMATS)
def test_a_note_that_has_always_been_there_moves(form, depth):
    chat = Chat(FORMATS[form], notes=[prose("note")], depth=depth)

    assert chat.turns(10) | chat.regenerate() == {"moved"}
    del chat.history[-4]
    assert is_edit(chat.turn())
    chat.history[-1][1] = reworded(chat.history[-1][1])
    assert is_edit(chat.turn())
    del chat.history[-2]
    assert is_edit(chat.turn())


def test_a_summary_is_renewed(chat):
    chat.card.append(f"[Summary: {prose('one')}\n{prose('two')}]")
    chat.turns(9)
    chat.card[-1] = f"[Summary: {reworded(prose('one'))}\n{prose('three')}]"

    assert chat.turn() == {"summary"}


def test_speakers_take_turns_with_cards_of_one_pattern(chat):
    seen = set()
    for number, name in enumerate(["Tobias", "Ysolde", "Tobias", "Odile", "Ysolde", "Odile"]):
        chat.speaker, chat.card = name, [f"{name} {prose(name)}", f"Age is {ord(name[0])}"]
        kinds = chat.turn()
        # The first card does not hold its speaker's name.
        seen |= kinds if number else set()

    assert seen == {"swapped"}


def test_a_macro_is_believed_once_it_has_changed_on_two_turns(chat):
    def turn(minute):
        chat.card[0] = f"It is 11:{minute} AM and {prose('rest of the line')}"
        return chat.turn()

    turn(10)
    assert [turn(minute) for minute in (11, 12, 13, 14)] == [{"reworded"}] * 2 + [{"macro"}] * 2
    assert all(chat.judge.may_move(each, "It is") for each in chat.judge.versions[:3])
    chat.card[0] = chat.card[0].replace("14", "15") + " Or not."
    assert chat.turn() == {"reworded"}


def test_a_macro_in_a_note_that_passes_for_the_users_message():
    chat, seen = Chat(FORMATS["gemma"]), []
    for mood in ("calm", "wry", "brisk", "dreamy", "tender"):
        chat.notes = [f"{prose('note')} The mood is {mood}."]
        seen.append(chat.turn())

    assert seen[-2:] == [{"macro"}] * 2


def test_a_word_that_a_person_keeps_changing_is_no_macro(chat):
    def change(word):
        chat.card[0] = reworded(chat.card[0], word)

    for word in ("red", "blue", "green", "black"):
        change(word)
        assert chat.regenerate() == {"reworded"}
    for word in ("white", "pink", "grey", "brown"):
        change(word)
        assert chat.turn() == {"reworded"}
        chat.turn()


@pytest.mark.parametrize(
    "tidy",
    [lambda text: text.rpartition(" ")[0], lambda text: text.replace(".", "…"), "*{}*".format],
)
def test_the_last_reply_is_tidied(chat, tidy):
    chat.history[-1][1] = tidy(chat.history[-1][1])

    assert chat.turn() == set()


def test_the_last_reply_loses_an_unfinished_sentence():
    chat = Chat(FORMATS["chatml"])
    reply = chat.history.pop()
    chat.judge.send(chat.prompt(), f"{prose('whole')} And then she went to the")
    chat.history.append([reply[0], prose("whole")])

    assert chat.turn() == set()


EDITS_OF_A_MESSAGE = {
    "a word": reworded,
    "a sentence less": lambda text: text[: text.index(". ") + 1],
    "a sentence more": lambda text: f"{text} {prose('more', 1)}",
    "a paragraph more": lambda text: f"{text}\n\n{prose('more', 1)}",
}


@pytest.mark.parametrize("at", [0, 1, 6, -3, -2, -1])
@pytest.mark.parametrize("edit", EDITS_OF_A_MESSAGE)
def test_a_message_is_edited_at_any_depth(chat, at, edit):
    chat.history[at][1] = EDITS_OF_A_MESSAGE[edit](chat.history[at][1])

    assert chat.turn() == {"edited"}


@pytest.mark.parametrize("at", [1, 6, -3, -2])
def test_a_message_is_deleted_or_rewritten_while_old_ones_drop_out(chat, at):
    del chat.history[at]
    assert is_edit(chat.turn())
    del chat.history[0]
    chat.history[at][1] = prose("something else")
    assert is_edit(chat.turn())


def test_a_comma_is_an_edit(chat):
    chat.history[4][1] = chat.history[4][1].replace(" ", ", ", 1)

    assert chat.turn() == {"edited"}


def test_one_of_two_like_messages_is_deleted(chat):
    chat.history[2][1] = chat.history[6][1] = "Go on."
    chat.turn()
    del chat.history[6]

    assert chat.turn() == {"deleted"}


def test_messages_that_open_alike_still_drop_out():
    chat = Chat(FORMATS["chatml"])
    for message in chat.history:
        message[1] = f"**At the inn**\n{message[1]}"
    chat.turn()
    del chat.history[:2]

    assert chat.turn() == {"dropped"}


def test_the_last_reply_is_rewritten_unless_the_frontend_never_keeps_one(chat):
    def rewrite():
        chat.history[-1][1] = prose(("rewritten", chat.said))
        return chat.turn()

    assert [rewrite() for _ in range(4)] == [{"edited"}] * 2 + [set()] * 2


@pytest.mark.parametrize(
    "cue",
    [
        "<|im_start|>assistant\n{}:",
        "<|im_start|>system\n[Write the next reply only as {}.]<|im_end|>\n<|im_start|>assistant\n",
    ],
)
def test_a_groups_last_reply_is_deleted_and_another_speaks(cue):
    form, judge = FORMATS["chatml"], Judge()
    history = Chat(form).prompt().removesuffix(form.cue)
    judge.send(history + cue.format("Odile"), f" {prose('deleted')}")

    assert "deleted" in judge.send(history + form.user.format(prose("next")) + cue.format("Tobias"))


def test_the_last_exchange_is_deleted(chat):
    del chat.history[-2:]

    assert is_edit(chat.turn())


def test_the_last_reply_is_edited_and_continued():
    judge, prompt = Judge(), Chat(FORMATS["chatml"]).prompt()
    judge.send(prompt, prose("reply", 6))

    assert judge.send(prompt + prose("reply", 6), " And more.") <= {"tidied"}
    assert judge.send(prompt + reworded(prose("reply", 6))) == {"edited"}


@pytest.mark.parametrize("part", ["card", "lore", "notes"])
def test_words_change_in_a_card_a_lore_entry_or_a_note(chat, part):
    chat.lore, chat.notes = [prose("lore")], [prose("note")]
    chat.turn()
    getattr(chat, part)[0] = reworded(getattr(chat, part)[0])

    assert is_edit(chat.turn())


def test_a_note_is_reworded_just_as_another_speaks(chat):
    chat.speaker, chat.card, chat.notes = "Odile", [f"Odile {prose('a')}"], [prose("note")]
    chat.turn()
    chat.speaker, chat.card = "Tobias", [f"Tobias {prose('b')}"]
    chat.notes = [reworded(prose("note"))]

    assert is_edit(chat.turn())


def test_a_card_is_reworded_while_another_speaks(chat):
    def speak(name, change=str):
        chat.speaker, chat.card = name, [change(f"{name} {prose(name)}")]
        return chat.turn()

    speak("Odile")
    assert speak("Tobias") == {"swapped"}
    assert "reworded" in speak("Odile", reworded)


def test_a_paragraph_leaves_a_card_that_has_been_there_for_a_while(chat):
    chat.turns(3)
    del chat.card[1]

    assert chat.turn() == {"reworded"}


def test_lore_is_reworded_while_it_is_away(chat):
    chat.lore = [prose("mill")]
    chat.turn()
    chat.lore = []
    chat.turn()
    chat.lore = [reworded(prose("mill"))]

    assert "reworded" in chat.turn()
    assert not chat.judge.may_move(chat.judge.versions[1], chat.history[0][1])


def test_an_old_version_stays_barred_after_the_edited_message_has_dropped_out(chat):
    old = chat.judge.versions[0]
    chat.history[1][1] = reworded(chat.history[1][1])
    chat.turn()
    del chat.history[:4]

    assert chat.turn() == {"dropped"}
    assert not chat.judge.may_move(old, chat.history[0][1])
    assert chat.judge.may_move(chat.judge.versions[1], chat.history[0][1])


def test_system_messages_that_a_template_has_merged_into_the_users():
    judge, form, seen = Judge(("<end_of_turn>",)), FORMATS["gemma"], []
    texts = [prose(number) for number in range(20)]
    for count, lore in ((9, "mill"), (11, "weir"), (13, "fair")):
        messages = [f"{prose('card')}\n\n{texts[0]}", *texts[1:count]]
        messages[-3] = f"{prose(lore)}\n\n{messages[-3]}"
        judge.sender = Sender(1000, (prose("card"), prose(lore)), knows_roles=True)
        turns = ((form.user, form.reply)[n % 2].format(text) for n, text in enumerate(messages))
        seen.append(judge.send("".join(turns) + form.cue, texts[count]))

    assert seen == [set(), {"entered", "left"}, {"entered", "left"}]


def test_a_story_grows_loses_its_start_and_is_edited():
    judge, story = Judge(), prose("story", 40)
    judge.send(story, f" {prose('next')}")
    story += f" {prose('next')} {prose('own')}"

    assert judge.send(story[300:]) - {"tidied"} == {"dropped"}
    assert is_edit(judge.send(story[300:900] + reworded(story[900:])))


@pytest.mark.parametrize("name", trace_names(BUILT_IN))
def test_the_recorded_chats(name):
    judge, turns = Judge(sender=Sender(limit=8000)), read_trace(name)

    found = [is_edit(judge.send(turn.prompt, turn.reply)) for turn in turns]

    # A macro is believed from the fourth turn on.
    first = 3 if name == "macros" else 0
    assert found[first:] == [turn.action in ("edit", "delete") for turn in turns[first:]]


@tries(100)
@given(st.sampled_from(list(FORMATS)), st.lists(st.integers(0, 2**16), min_size=1, max_size=8))
def test_no_cell_that_saw_text_which_was_taken_back_may_move(form, draws):
    chat, taken_back = Chat(FORMATS[form]), []
    for number, draw in enumerate(draws):
        chance = random.Random(draw)
        chat.lore = [prose(name) for name in ("mill", "weir") if chance.random() < 0.5]
        del chat.history[: chance.randrange(3)]
        is_changed = chance.random() < 0.4
        if is_changed:
            message = chance.choice(chat.history[2:-1])
            taken_back.append(message[1])
            # A third deletion at one place would pass for a frontend that keeps its examples.
            if chance.random() < 0.5 or len(taken_back) > 2:
                message[1] = reworded(message[1], f"word{number}")
            else:
                chat.history.remove(message)
        chat.history += [["user", prose((number, "a"))], ["reply", prose((number, "b"))]]

        assert is_edit(chat.turn()) == is_changed
        for version in chat.judge.versions[1:]:
            held = {line.text for line in version.outline.lines}
            for text in taken_back:
                assert not (
                    any(text in line for line in held) and chat.judge.may_move(version, text)
                )


@tries(100)
@given(st.lists(st.lists(st.sampled_from([*FORMATS["chatml"].cue.split("|"), "<|im_end|>", "\n", ":", "[", "]", "A. ", "é", "\ud800", "</think>", "### ", "Summary:", "some more words that make it a long line"]), max_size=40), max_size=4))  # fmt: skip
def test_any_text_can_be_judged(prompts):
    judge = Judge()
    for pieces in prompts:
        prompt = "".join(pieces).encode(errors="replace").decode()
        judge.send(prompt, prompt[:40])
        outline = judge.versions[0].outline
        assert all(line.size > 0 and line.text.strip() for line in outline.lines)
        for version in judge.versions:
            judge.review.first_change(version, EDITS)


@pytest.mark.slow
def test_the_instruct_templates_that_sillytavern_ships():
    def judged(template):
        wrap = "\n" * template["wrap"]

        def around(role):
            role = "input" if role == "system" and template["system_same_as_user"] else role
            prefix, suffix = template[f"{role}_sequence"], template[f"{role}_suffix"]
            parts = (prefix + wrap if prefix else "", suffix or wrap)
            names = {"input": "Robin", "output": "Maren", "system": "System"}
            return "{}".join(part.replace("{{name}}", names[role]) for part in parts)

        ending = template["output_suffix"].strip()
        reply = around("output")
        chat = Chat(
            Format(around("system"), around("input"), reply, reply.partition("{}")[0], (ending,))
        )
        chat.notes, chat.lore = [prose("note")], [prose("lore")]
        del chat.history[:2]
        routine = chat.turns(2) | chat.regenerate()
        chat.history[5][1] = reworded(chat.history[5][1])
        edited = chat.turn()
        del chat.history[-4]
        assert is_edit(edited) and is_edit(chat.turn())
        return not is_edit(routine)

    files = (installed() / "default/content/presets/instruct").glob("*.json")
    templates = {file.stem: json.loads(file.read_bytes()) for file in files}
    # Tapster replaces KoboldAI's placeholders with the model's own markers.
    marked = {n: t for n, t in templates.items() if t["input_sequence"] and n != "KoboldAI"}

    assert len(marked) > 25
    # In these a note cannot be told from a message, so lore that enters there is evaluated.
    assert {name for name, template in marked.items() if not judged(template)} == {
        *("Dots1", "Koala", "Llama-3-Instruct-Names", "OpenOrca-OpenChat", "Vicuna 1.1"),
        "simple-proxy-for-tavern",
    }
