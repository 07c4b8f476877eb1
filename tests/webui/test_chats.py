"""What is stored, cached and deleted, through the page's routes."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed

from tapster.webui.chats import asking
from tapster.webui.chats.records import Line, Swipe
from tests.support.server import reading_ahead
from tests.support.site import OpenChat, chat_file, idle_work, submit
from tests.support.waiting import until

pytestmark = pytest.mark.slow

TALE = [f"On day {n * 37} the river rose by {n * n} inches." for n in range(60)]


def answered(chat, text):
    count = len(chat.rows)
    chat.do("send", text=text)
    until(lambda: len(chat.rows) == count + 2 and 'data-busy="yes"' not in chat.page)
    return chat


def test_a_draft_leaves_only_its_last_words_for_send(server):
    cold, typed = (OpenChat.start(server, "maren", chat_file(TALE)) for _ in range(2))
    message = "I have come a long way to ask you about the flood of last winter, and the ferry"

    with ExitStack() as stack:
        with reading_ahead(server):
            socket = stack.enter_context(typed.socket())
        with reading_ahead(server):
            socket.send(json.dumps({"text": message}))
        assert len(typed.rows) == len(TALE)
        answered(typed, f"{message} too.")

    assert typed.evaluated <= 10
    assert answered(cold, f"{message} too.").evaluated > 1000


def test_deleting_a_chat_deletes_its_text_and_its_cache_and_no_other(serve, tmp_path):
    with serve(tmp_path) as server:
        urls = [
            answered(OpenChat.start(server, "maren", chat_file(TALE)), word).url
            for word in ("marmalade", "quince")
        ]
    files = len(list(tmp_path.glob("cache/*.kv")))

    with serve(tmp_path) as server:
        doomed, kept = (OpenChat(server, url) for url in urls)
        answered(doomed, "Again.").do("delete")
        assert (files, len(list(tmp_path.glob("cache/*.kv")))) == (2, 1)
        assert not any(b"marmalade" in file.read_bytes() for file in tmp_path.glob("chats.*"))
        assert "marmalade" not in server.client.get("/tapster/last-prompt").text
        assert server.client.get(doomed.url).status_code == 404
    assert len(list(tmp_path.glob("cache/*.kv"))) == 1

    with serve(tmp_path) as server:
        assert answered(OpenChat(server, kept.url), "Again.").evaluated < 100


def test_only_the_end_of_a_long_chat_is_read_and_its_start_seldom_moves():
    lines = [Line("user", (Swipe(f"{n:0200}"),), position=n) for n in range(10_000)]

    read = [asking.recent_lines(reversed(lines[:end]), 4096) for end in range(9_936, 10_000)]

    assert all(20_000 < 216 * len(messages) < 28_000 for messages in read)
    assert len({messages[0].position for messages in read}) <= 3


def test_a_text_past_the_limit_is_refused_by_name(server):
    chat = OpenChat.start(server, "maren")

    assert "200,000 characters" in submit(server, f"{chat.url}/send", text="x" * 200_001).text
    assert "4 MiB" in submit(server, f"{chat.url}/send", text="x" * 2**22).text
    with chat.socket() as socket, pytest.raises(ConnectionClosed, match="1009"):
        socket.send("x" * (2**20 + 1))
        while True:
            socket.recv(30)
    assert len(chat.rows) == 1


def test_a_socket_that_is_cut_off_while_it_is_being_told_logs_no_fault(server):
    chat = OpenChat.start(server, "maren")
    header_of_a_huge_text = b"\x81\xff" + (2**30).to_bytes(8) + bytes(4)

    # The fault needs the cut to fall in the very moment of the first fragments.
    for number in range(400):
        with chat.socket() as socket:
            time.sleep(number % 40 / 10_000)
            socket.socket.sendall(header_of_a_huge_text)
            with pytest.raises(ConnectionClosed, match="1009"):
                list(socket)

    assert "Traceback" not in server.log


def test_a_second_swipe_was_written_ahead(serve, tmp_path):
    with serve(tmp_path) as server:
        chat = answered(OpenChat.start(server, "maren"), "Hello.")
        for number in (1, 2):
            chat.do(f"messages/{chat.last_id}/show/{number}")
            until(lambda: 'data-busy="yes"' not in chat.page)
            until(lambda n=number: idle_work(server)["Swipes written ahead"] == (n - 1, n))

        assert chat.evaluated == 0
        assert len(set(chat.rows[-1]["swipes"])) == 3


def test_the_command_imports_a_chat_beside_a_running_server(server, folder, tmp_path):
    rows = [{"name": "Tobias", "mes": "The kelp is in."}, {"is_user": True, "mes": "Good."}]
    file = tmp_path / "kelp.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    command = [sys.executable, "-m", "tapster", "import", file, "--data-dir", folder]

    ran = subprocess.run(command, capture_output=True, text=True)

    assert (ran.returncode, ran.stdout) == (0, f"{file}: added a chat with Tobias.\n")
    assert " is in." in server.client.get("/ui/search?q=kelp").text
