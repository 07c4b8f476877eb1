import json
from pathlib import Path

import pytest

from tapster.native.errors import RequestError
from tapster.webui.chats.jsonl import read_chat, write_chat

NAMES = {"char": "Maren", "user": "Robin"}
HEADER = {
    "user_name": "unused",
    "character_name": "unused",
    "chat_metadata": {"note_prompt": "Rain.", "note_depth": 2, "x": 1},
}
ROWS = [
    {
        "name": "Maren", "is_user": False, "is_system": False, "send_date": "May 1", "mes": "B\u2028b",
        "swipes": ["A", "B\u2028b"], "swipe_id": 1, "extra": {"reasoning": "Hmm.", "api": "kobold"},
        "swipe_info": [
            {"send_date": 1, "extra": {}}, {"send_date": 2, "extra": {"reasoning": "Hmm."}},
        ],
    },
    {"name": "Ann", "is_user": True, "is_system": True, "send_date": 5, "mes": "", "extra": {}},
]  # fmt: skip


def file_of(rows, ending="\n"):
    return ending.join(json.dumps(row, ensure_ascii=False) for row in rows).encode()


def exported(raw):
    file = read_chat(raw, "t")
    rows = list(map(json.loads, write_chat(file.chat, file.lines(), NAMES).split(b"\n")[:-1]))
    assert rows[0]["chat_metadata"].pop("tapster")["title"] == "t"
    return rows


def test_an_export_gives_back_all_that_was_imported():
    file = read_chat(file_of([HEADER, *ROWS]), "t")
    chat, lines = file.chat, list(file.lines())

    assert (chat.note, chat.note_depth, lines[1].is_hidden) == ("Rain.", 2, True)
    assert (lines[0].swipe.text, lines[0].swipe.reasoning) == ("B\u2028b", "Hmm.")
    assert exported(file_of([HEADER, *ROWS])) == [HEADER, *ROWS]


def test_a_file_as_people_save_it_reads_alike():
    loose = [HEADER, ROWS[0] | {"swipe_id": "1", "is_user": "false"}, {}, ROWS[1]]

    assert exported(b"\xef\xbb\xbf" + file_of(loose, "\r\n\r\n")) == [HEADER, *ROWS]


def test_variables_keep_their_types_and_a_note_that_is_off_stays_off():
    metadata = {"variables": {"n": 5, "on": True}, "note_prompt": "Rain.", "note_interval": 0}
    raw = file_of([{"chat_metadata": metadata | {"note_depth": 4}}, *ROWS])

    chat = read_chat(raw, "t").chat

    assert (chat.variables, chat.note) == ({"n": "5", "on": "true"}, "")
    assert exported(raw)[0]["chat_metadata"] == metadata | {"note_depth": 4}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "empty"),
        (b'{"mes": "a"}\n{"mes": "b', "Line 2"),
        (b'{"name": "a"}', "no text"),
        (b"\xff\xfe", "UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(raw, cause):
    with pytest.raises(RequestError, match=cause):
        list(read_chat(raw, "t").lines())


def test_a_real_chat_imports():
    path = Path(__file__).parents[3] / "shared/samples/chat-aqua.jsonl"
    if not path.exists():
        pytest.skip("other people's sample files are not beside the repository")
    original = json.loads(path.read_bytes().splitlines()[1])

    assert original.items() <= exported(path.read_bytes())[1].items()
