"""The extension, in a real SillyTavern."""

import io
import json
import re
import zipfile

import pytest

from tapster.cli.main import main
from tests.support.frontend import sentence
from tests.support.relay import Relay
from tests.support.server import one_word_tapster, until_quiet
from tests.support.sillytavern import Tavern, missing_tools
from tests.support.stand_in_backend import StandIn
from tests.support.waiting import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(missing_tools() is not None, reason=str(missing_tools())),
]

KEY = "open-sesame"
# These go into the note. In a card, SillyTavern's own token counter would run them at odd times.
COUNTERS = "{{incvar::turns}} {{addglobalvar::all::1}}"
LORE = [
    {"key": ["Saltgate"], "content": f"Saltgate. {sentence(1, 30)}", "sticky": 4, "cooldown": 3},
    {"key": ["Quince"], "content": f"Quince. {sentence(2, 30)}", "position": 4, "depth": 2},
]
# Runs between any two of the browser's tasks, as a save or a click could.
WATCH = """
const state = () => JSON.stringify([
    context.chat, script.chat_metadata, context.extensionSettings.variables, script.extension_prompts,
    script.this_chid, script.name2, script.getCurrentChatId(), $('#send_textarea').val(), String(fetch),
]);
$('#send_textarea').val(args.text);
const seen = new Set([state()]), {port1, port2} = new MessageChannel();
port1.onmessage = () => { seen.add(state()); port2.postMessage(0); };
port2.postMessage(0);
$('#send_textarea')[0].dispatchEvent(new Event('input', {bubbles: true}));
await sleep(args.ms);
port1.close();
return seen.size;
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tapster")
    with one_word_tapster(folder, "--api-key", KEY) as running:
        running.client.headers["authorization"] = f"Bearer {KEY}"
        running.folder = folder
        yield running


@pytest.fixture
def relay(server):
    with Relay(server.url) as running:
        yield running


def prompt_of(body):
    return body.get("prompt") or body["messages"]


def bodies_of(call):
    ((bodies,),) = prompt_of(call.body)["one_of"]
    return bodies


def told_prompts(call):
    """Those that are to be read to their end."""
    return [prompt_of(body) for body in bodies_of(call) if "typing" not in body]


def wait_until_told(tavern, relay, text):
    def holds_it():
        # The page's requests go on only while Playwright is called.
        tavern.page.wait_for_timeout(20)
        return any(c.pieces and text in json.dumps(told_prompts(c)) for c in relay.told[-1:])

    until(holds_it, 30)
    return told_prompts(relay.told[-1])


def type_until_told(tavern, relay, text):
    tavern.type(text)
    return wait_until_told(tavern, relay, text)


def set_up(tavern, relay, mode, names, macros="", context=1024):
    tavern.connect(mode, relay.url, context=context, response=16)
    for name in names:
        tavern.start_chat(name, sentence(name, 40), sentence(("greeting", name)))
    if len(names) > 1:
        tavern.start_group(names, "pooled")
    tavern.set_note(macros + sentence("note", 20), 4)
    tavern.run(
        "context.chat.push(...args.lines.map((mes, n) => ({name: 'User', is_user: true, mes, extra: {}})));"
        "await context.saveChat(); await context.reloadCurrentChat();",
        lines=[sentence(number, 40) for number in range(20)],
    )


def prepared(tavern):
    tavern.set_key(KEY)
    tavern.use_chatml()
    tavern.use_lore(LORE)
    return tavern


@pytest.fixture(scope="class")
def tavern(tmp_path_factory):
    with Tavern(tmp_path_factory.mktemp("tavern"), with_extension=True) as running:
        yield prepared(running)


class TestInOneTavern:
    @pytest.mark.parametrize(
        ("mode", "names"),
        [
            ("text-koboldcpp", ["Ada"]),
            ("text-llamacpp", ["Bram", "Cleo"]),
            ("text-generic", ["Dara"]),
            ("chat-custom", ["Edda", "Finn"]),
        ],
    )
    def test_it_tells_the_very_prompt_that_send_then_makes(
        self, tavern, relay, server, mode, names
    ):
        set_up(tavern, relay, mode, names, "{{pick::red::green::blue}} ")
        tavern.run(
            "Object.assign(context.chatCompletionSettings, {squash_system_messages: true,"
            " custom_prompt_post_processing: 'merge'});"
        )
        for words in ("To Saltgate.", "And Quince.", "Saltgate again."):
            told = type_until_told(tavern, relay, words)
            until_quiet(server)
            tavern.press_send()

            assert prompt_of(relay.asked[-1].body) in told
            assert relay.asked[-1].timings["prompt_n"] == 1
        assert not [toast for toast in tavern.take_toasts() if toast.kind == "error"]

    @pytest.mark.parametrize("mode", ["text-llamacpp", "chat-custom"])
    def test_send_tells_the_last_words_and_the_chosen_speaker(self, tavern, relay, mode):
        # In a full context the last words may push a message out, which only a dry run shows.
        set_up(tavern, relay, mode, [f"Lars {mode}", f"Mona {mode}"], context=2048)
        type_until_told(tavern, relay, "Along the riv")

        tavern.send('Along the river, $& "slowly".')

        sent = prompt_of(relay.asked[-1].body)
        assert [sent] in map(told_prompts, relay.told)

    @pytest.mark.parametrize("mode", ["text-koboldcpp", "chat-custom"])
    def test_unsent_text_reaches_no_log_and_no_file(self, tavern, relay, server, mode):
        set_up(tavern, relay, mode, [f"Gale {mode}"])
        tavern.send("A public remark.")

        type_until_told(tavern, relay, "Xylophone, never sent.")
        tavern.page.fill("#send_textarea", "")
        tavern.send("Another remark.")

        assert "Another remark" in tavern.log_file.read_text()
        files = [tavern.log_file, *tavern.user_folder.rglob("*"), *server.folder.rglob("*")]
        assert not [f for f in files if f.is_file() and b"Xylophone" in f.read_bytes()]
        stored = tavern.run(
            "return await SillyTavern.libs.localforage.createInstance({name: 'SillyTavern_ChatCompletions'}).getItem('tokenCache');"
        )
        assert stored and not [name for name in stored if "Tapster" in name]

    @pytest.mark.parametrize("mode", ["text-generic", "chat-custom"])
    def test_it_marks_text_that_is_still_being_typed_until_a_pause(self, tavern, relay, mode):
        set_up(tavern, relay, mode, [f"Nell {mode}"])
        words = "We row up the river as far as the mill."

        tavern.type(words, 0.1)
        wait_until_told(tavern, relay, words)
        tavern.page.fill("#send_textarea", "")

        marks = [
            body["typing"] for call in relay.told for body in bodies_of(call) if "typing" in body
        ]
        assert marks and all(map(words.startswith, marks))

    def test_it_foresees_that_the_next_words_push_a_message_out(self, tavern, relay):
        set_up(tavern, relay, "text-llamacpp", ["Olaf"])

        for word in sentence("pushing", 150).split():
            tavern.type(f"{word} ", 0.05)
            if pairs := [bodies for bodies in map(bodies_of, relay.told) if len(bodies) > 1]:
                break
        tavern.page.fill("#send_textarea", "")

        now, soon = (json.dumps(prompt_of(body)) for body in pairs[0])
        oldest = next(number for number in range(20) if sentence(number, 40) in now)
        assert sentence(oldest, 40) not in soon and sentence(oldest + 1, 40) in soon
        assert " the the the" not in json.dumps([call.body for call in relay.told])

    def test_an_edit_is_read_before_anything_is_typed(self, tavern, relay, server):
        set_up(tavern, relay, "text-llamacpp", ["Hale"])
        tavern.send("Onward.")

        tavern.page.locator(".mes_edit").nth(-4).dispatch_event("click")
        tavern.page.fill("#curEditTextarea", "Rewritten by hand.")
        tavern.page.locator(".mes_edit_done:visible").click()
        wait_until_told(tavern, relay, "Rewritten by hand.")
        until_quiet(server)

        tavern.send("Go.")
        timings = relay.asked[-1].timings
        assert timings["prompt_n"] <= 16 and timings["cache_moved_n"] == 0

    @pytest.mark.parametrize("fails", [False, True])
    def test_nothing_ever_sees_the_dry_run_even_if_it_fails(self, tavern, relay, fails):
        set_up(tavern, relay, "text-llamacpp", [f"Ines {fails}", f"Jory {fails}"], COUNTERS)
        tavern.send("To Saltgate.")
        tavern.page.wait_for_timeout(1200)
        if fails:
            tavern.run(
                "Object.defineProperty(context.powerUserSettings, 'collapse_newlines',"
                " {configurable: true, get() { window.thrown = true; throw new Error('Broken.'); }});"
            )

        states = tavern.run(WATCH, text="{{setvar::typed::1}} Quince.", ms=3000)

        assert states == 1
        if fails:
            assert tavern.run("return !!window.thrown;")
        else:
            wait_until_told(tavern, relay, "Quince.")
        tavern.run(
            "delete context.powerUserSettings.collapse_newlines; $('#send_textarea').val('');"
        )

    @pytest.mark.parametrize("mode", ["text-llamacpp", "chat-custom"])
    def test_another_server_hears_nothing_of_what_is_typed(self, tavern, mode):
        with StandIn("koboldcpp") as other:
            assert tavern.connect(mode, other.url)
            tavern.start_chat(f"Kit {mode}", sentence("card"), "Hello.")
            tavern.type("Xylophone.")
            tavern.page.wait_for_timeout(1000)
            tavern.page.fill("#send_textarea", "")

        assert other.fetched
        assert not re.search("Xylophone|ahead", str([other.asked, other.fetched]))


def test_the_saved_chat_and_the_sent_prompts_are_the_same_without_it(tmp_path, server):
    def play(*, with_extension):
        folder = tmp_path / str(with_extension)
        with Relay(server.url) as relay, Tavern(folder, with_extension=with_extension) as tavern:
            set_up(prepared(tavern), relay, "text-koboldcpp", ["Ada"], COUNTERS)
            # Each pause puts Send at another point of the extension's work.
            for number, words in enumerate(
                ["Saltgate.", "On.", "Quince.", "Saltgate.", "Up.", "Saltgate."]
            ):
                tavern.type(words)
                tavern.page.wait_for_timeout([0, 10, 700, 30, 60, 300][number])
                tavern.press_send()
            tavern.swipe()
            tavern.run("await context.saveChat();")
            (file,) = tavern.user_folder.glob("chats/Ada/*.jsonl")
            head, *messages = map(json.loads, file.read_text().splitlines())
            variables = tavern.run("return context.extensionSettings.variables;")
        assert bool(relay.told) == with_extension and variables["global"]["all"]
        del head["chat_metadata"]["integrity"]
        timeless = [
            {
                key: type(value) if re.search("date|gen_|extra|info", key) else value
                for key, value in message.items()
            }
            for message in messages
        ]
        return head, timeless, variables, [prompt_of(call.body) for call in relay.asked]

    assert play(with_extension=True) == play(with_extension=False)


def test_the_command_and_the_download_give_the_same_files(tmp_path, server, capsys):
    user = tmp_path / "Silly Tavern/data/default-user"
    command = ["install-extension", str(user.parents[1]), "--data-dir", str(tmp_path)]
    assert main(command) == 1 and "no SillyTavern user" in capsys.readouterr().err
    (user / "chats").mkdir(parents=True)
    (user / "settings.json").write_text("{}")

    assert main(command) == main(command) == 0
    packed = zipfile.ZipFile(
        io.BytesIO(server.client.get("/ui/status/tapster-extension.zip").content)
    )

    installed = {
        f"tapster/{f.name}": f.read_bytes() for f in (user / "extensions/tapster").iterdir()
    }
    assert "tapster/manifest.json" in installed
    assert installed == {name: packed.read(name) for name in packed.namelist()}
