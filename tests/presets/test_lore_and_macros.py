"""Lore and macros at their limits, and on any input."""

import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.errors import RequestError
from tapster.presets.building import lore_scan
from tapster.presets.building.js_regex import compile_key
from tapster.presets.building.macros import expand, expand_story
from tapster.presets.files.lore_writing import written_entry
from tapster.presets.files.lorebooks import read_entry, read_lorebook
from tapster.presets.managing import exporting, lore_editing
from tests.presets.test_import import NOVELAI, OLD_CONTEXT, OLD_INSTRUCT
from tests.presets.test_managing import take
from tests.support.fuzzing import (
    made_of,
    mutated,
    refused_or,
    results,
    tries,
)

HELLO = ("user", "Hello")


@pytest.fixture
def fired(home):
    def write(*entries, preset=""):
        home.write("lorebooks/book.json", {"entries": dict(enumerate(entries))})
        home.write("characters/ann.toml", f'lorebooks = "book"\n{preset}')
        return lambda *turns: [e.content for e in home.prepare(*turns, model="character/ann").lore]

    return write


@pytest.mark.parametrize("delayed", [0, 4000])
def test_a_long_chain_looks_at_an_entry_only_when_its_key_comes_up(fired, monkeypatch, delayed):
    looks, is_called = [], lore_scan.Scan._is_called
    monkeypatch.setattr(
        lore_scan.Scan, "_is_called", lambda scan, n: looks.append(n) or is_called(scan, n)
    )
    chain = [{"key": [f"k{n}"], "content": f"k{n + 1}"} for n in range(5000)]
    for entry in chain[5000 - delayed :]:
        entry["delayUntilRecursion"] = True

    contents = fired(*chain)(("user", "k0"))

    assert len(contents) > 100 and set(contents) == {f"k{n + 1}" for n in range(len(contents))}
    assert len(looks) == len(contents) + 1 + delayed


def test_chances_and_weights_are_kept_to(fired):
    ask = fired(
        {"constant": True, "content": "half", "probability": "50%"},
        {"constant": True, "content": "rare", "group": "a, b", "groupWeight": 100},
        {"constant": True, "content": "often", "group": "b", "groupWeight": 300},
    )
    lore_scan._DICE.seed(0)

    counts = Counter(content for _ in range(200) for content in ask(HELLO))

    assert counts["rare"] + counts["often"] == 200
    assert 75 < counts["half"] < 125 and 30 < counts["rare"] < 70


def test_a_sticky_entry_that_had_luck_stays_for_its_whole_time(fired):
    ask = fired({"key": ["otter"], "content": "LORE", "probability": 50, "sticky": 5})

    def turns(first):
        chat = [("user", first), *[("assistant", "Hm."), HELLO] * 3]
        return tuple(bool(ask(*chat[:length])) for length in (1, 3, 5, 7))

    assert {turns(f"otter {n}") for n in range(12)} == {(True, True, True, False), (False,) * 4}


def test_outlets_filters_triggers_and_other_texts_to_scan(fired, home):
    ask = fired(
        {"constant": True, "content": "OUT", "position": 7, "outletName": "end"},
        {"key": ["oars"], "content": "persona", "matchPersonaDescription": True},
        {"key": ["oars"], "content": "not scanned"},
        {"constant": True, "content": "only Bo", "characterFilter": {"names": ["Bo"]}},
        {
            "constant": True,
            "content": "not Bo",
            "characterFilter": {"names": ["Bo"], "isExclude": True},
        },
        {"constant": True, "content": "continue", "triggers": ["continue"]},
        {"constant": True, "content": "normal", "triggers": ["Normal"]},
        preset='persona = "Has oars."\npost_history = "({{outlet::end}})"',
    )

    assert set(ask(HELLO)) == {"OUT", "persona", "not Bo", "normal"}
    assert "(OUT)" in home.prompt(HELLO, model="character/ann")


def test_macros_that_would_never_end_are_refused_or_left_as_text():
    with pytest.raises(RequestError, match="characters"):
        expand("{{.a = x}}" + "{{.a = {{.a}}{{.a}}}}" * 64, {})

    for opening, closing in (("{{", "}}"), ("{{if 1}}", "{{/if}}"), ("{{x::", ""), ("", "{{/if}}")):
        text = opening * 20_000 + "core" + closing * 20_000
        assert "core" in expand(text, {})


KNOWN = ["{{if ", "{{#if ", "{{else}}", "{{/if}}", "{{.a", "{{setvar::", "{{/setvar}}", "{{//", "{{roll ", "{{time::UTC+99}}", "{{space::", "{{datetimeformat ", "+=", "<", "!", "char", "9" * 400, "²", "\ud83d"]  # fmt: skip
UNKNOWN = ["{{", "}}", "{", "}", "x", " ", "::", ":", "\n", "#", "1"]


@pytest.mark.slow
@tries(4000)
@given(made_of(KNOWN + UNKNOWN + ["}}"] * 6, 0, 12), made_of(UNKNOWN, 0, 14))
def test_any_text_expands_and_what_holds_no_known_macro_stays(text, plain):
    names = {"char": "{{hidden}}", "hidden": "secret"}

    assert "secret" not in expand(text, names) + expand_story(text, {})
    assert re.sub(r"[\s:#]", "", expand(plain, {})) == re.sub(r"[\s:#]", "", plain)


@pytest.mark.slow
def test_any_pattern_compiles_or_is_refused():
    bits = [*"\\[]^(){}?*+|.,-<>=!:$uxkcpP09adwWb", "\\u{110000}", "\\ud83e", "\\p{Nope}", "\\k<a>"]

    def attempt(key):
        try:
            return bool(compile_key("/{}/{}".format(*key)).search("a0 b"))
        except ValueError:
            return "refused"

    assert len(results(st.tuples(made_of(bits, 1, 7), st.sampled_from("iu")), attempt, 4000)) == 3


def test_a_mutated_file_is_refused_or_else_serves_exports_and_opens_in_the_editor(home):
    entry = written_entry(
        read_entry("0", {"key": ["hello"], "content": "@@activate\nx", "sticky": 2, "group": "g"}),
        0,
        in_card=True,
    )
    files = [
        NOVELAI,
        {"type": "risu", "data": [{"key": "hello", "content": "x", "insertorder": 1}]},
        {"spec": "chara_card_v2", "data": {"name": "It", "character_book": {"entries": [entry]}}},
        {
            "instruct": OLD_INSTRUCT,
            "context": OLD_CONTEXT,
            "preset": {"temp": 1, "top_k": 2, "logit_bias": [{"text": "a"}]},
            "sysprompt": {"name": "a", "content": "b"},
        },
    ]

    def serve(file):
        imported = take(home, file, name="it", replace=True)
        kinds = {place.partition("/")[0] for place in imported.files}
        home.write("characters/default.toml", 'lorebooks = "it"' if "lorebooks" in kinds else "")
        home.prepare(HELLO, model="character/it" if imported.character else "")
        book = f"card:{imported.character}" if imported.character else "it"
        for form in lore_editing.read_entries(home.library, book):
            lore_editing.save_entry(home.library, book, form)
        exporting.export_named(home.library, "it", "json")

    seen = results(st.sampled_from(files).flatmap(mutated), refused_or(serve))
    assert seen["taken"] > 100 and seen["refused"]


@pytest.mark.parametrize("in_card", [True, False])
@given(mutated(written_entry(read_entry("0", {"key": ["a"], "content": "x"}), 0, in_card=False)))
def test_an_entry_that_is_written_reads_back_the_same(in_card, raw):
    for entry in read_lorebook({"entries": [raw]}):
        assert read_entry("0", written_entry(entry, 0, in_card=in_card)) == entry
