"""The tiny model writes random bytes, so whatever fits the constraint is the constraint's doing."""

import json
import re

import pytest

from tapster.native.errors import EngineError, RequestError
from tapster.native.request import Constraint
from tests.support.llama_source import llama_source


def constrained(engine, kind, source, seed=0, tokens=200, **sampling):
    constraint = Constraint(kind=kind, source=source, field="f")
    return engine.complete("Go", tokens, constraint=constraint, sampling={"seed": seed, **sampling})


@pytest.mark.parametrize(
    ("kind", "source", "pattern"),
    [
        ("gbnf", 'root ::= "{" "}"', r"\{\}"),
        ("gbnf", "root ::= <[72]> <[105]>", "Hi"),
        (
            "gbnf",
            'root ::= "a" <[48-50,57]>{2} ( !<[0-119,121-999]> | "y" ) "z"',
            "a[0129]{2}[xy]z",
        ),
        ("gbnf", 'root ::= "a"{2}{2} "b"?+ "c"', "aaaab*c"),
        ("gbnf", 'root ::= word "s!"\r\nword ::= [r-t]{1,3} # plural', "[r-t]{1,3}s!"),
        ("gbnf", r'root ::= "\u00e9\x41\[\n" [\]\-/] .', r"éA\[\n[]/-](?s:.)"),
        ("gbnf", 'root ::= "(" start ")"\nstart ::= root | "x" | "y" | "z"', r"(\(+)[xyz]\)+"),
        ("regex", r"^\d{3}/[a-c]{1,4}\.$", r"\d{3}/[a-c]{1,4}\."),
        ("choice", json.dumps(["Red", "Re", 'é"\n']), 'Red|Re|é"\n'),
        (
            "json",
            '{"type": "array", "items": {"enum": [1, "a"]}, "maxItems": 2}',
            r'\[((1|"a")(, ?(1|"a"))?)?\]',
        ),
    ],
)
def test_every_reply_fits_and_ends_by_itself(rig, kind, source, pattern):
    engine = rig()
    for seed in range(6):
        reply = constrained(engine, kind, source, seed)
        assert re.fullmatch(pattern, reply.text) and reply.done.finish == "eos"


def test_llama_cpps_own_grammars_compile(rig):
    engine, files = rig(), list((llama_source() / "grammars").glob("*.gbnf"))

    finishes = [
        constrained(engine, "gbnf", file.read_text("utf-8"), tokens=8).done.finish for file in files
    ]

    assert len(finishes) > 5 and set(finishes) <= {"length", "eos"}


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("gbnf", "root ::= (", r"Expected '\)'"),
        ("gbnf", 'main ::= "a"', "no rule named root"),
        ("gbnf", "root ::= other", "no rule named other"),
        ("gbnf", "root ::= " + "(" * 5000, "nested too deeply"),
        ("gbnf", 'root ::= "\\', "Unknown escape"),
        ("gbnf", 'root ::= "\\UFFFFFFFF"', "is no character"),
        ("regex", "(?=a)b", "look-around"),
        ("json", '{"uniqueItems": true}', "uniqueItems"),
        ("json", '{"type": "integer", "minimum": 2, "maximum": 1}', "minimum"),
    ],
)
def test_a_bad_constraint_says_what_is_wrong(rig, kind, source, cause):
    with pytest.raises(RequestError, match=cause):
        constrained(rig(), kind, source)


def test_bans_and_constraints_hold_together_or_the_reply_fails_alone(rig):
    engine = rig()

    texts = {
        constrained(engine, "regex", "a(bc|cd)e", seed, banned_phrases=["bc"]).text
        for seed in range(8)
    }
    with pytest.raises(EngineError, match="no token to write"):
        assert constrained(engine, "regex", "ab", logit_bias=[(ord("b"), None)]).done

    assert texts == {"acde"}
    assert constrained(engine, "regex", "ab", ban_eos=True, min_tokens=9).text == "ab"
