"""Run a real SillyTavern on fresh data and drive it in headless Chromium."""

import base64
import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import httpx2
from playwright.sync_api import Page, Request, sync_playwright

from tapster.webui import extension
from tests.support import quick_suite
from tests.support.work_folder import WORK_DIR, made_once

VERSION = "1.19.0"
MODES = ("kobold-classic", "text-koboldcpp", "text-llamacpp", "text-generic", "chat-custom")
_GROUP_ORDERS = ("natural", "list", "manual", "pooled")

WEBPACK_CACHE = WORK_DIR / f"sillytavern-{VERSION}-webpack"
START_SECONDS = 300
ACTION_SECONDS = 120
CONNECT_SECONDS = 30
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
CHROMIUM_ARGS = (
    "--no-sandbox",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
)
SERVER_CONFIG = """\
listen: false
whitelistDockerHosts: false
browserLaunch: {enabled: false}
extensions: {enabled: true, autoUpdate: false, models: {autoDownload: false}}
enableDownloadableTokenizers: false
enableServerPluginsAutoUpdate: false
logging: {enableAccessLog: false}
"""

_RECORD_TOASTS = """
await new Promise(ready => context.eventSource.once(context.eventTypes.APP_READY, ready));
window.toasts = [];
toastr.subscribe(({state, map}) => {
    if (state === 'visible') {
        toasts.push({kind: map.type, title: map.title ?? '', text: String(map.message)});
    }
});
"""
_CONNECT = """
const pick = (id, value) => $(id).val() === value || $(id).val(value).trigger('change');
const type = (id, value) => $(id).val(value).trigger('input');
const tick = (id, value) => $(id).prop('checked', value).trigger('input').trigger('change');
let button;
if (args.mode === 'kobold-classic') {
    type('#api_url_text', args.url + '/api');
    pick('#main_api', 'kobold');
    // Until the server's version is known, a dry run that is still due would complain of streaming.
    tick('#streaming_kobold', false);
    button = '#api_button';
} else if (args.mode === 'chat-custom') {
    type('#custom_api_url_text', args.url + '/v1');
    pick('#chat_completion_source', 'custom');
    pick('#main_api', 'openai');
    tick('#stream_toggle', args.stream);
    type('#openai_max_context', args.context);
    type('#openai_max_tokens', args.response);
    button = '#api_button_openai';
} else {
    const backend = args.mode.replace('text-', '');
    type(`#${backend}_api_url_text`, args.url);
    pick('#textgen_type', backend);
    pick('#main_api', 'textgenerationwebui');
    tick('#streaming_textgenerationwebui', args.stream);
    button = '#api_button_textgenerationwebui';
}
type('#max_context', args.context);
type('#amount_gen', args.response);
// Changing the API starts a status check of its own, which must not be taken for ours.
await sleep(500);
script.setOnlineStatus('no_connection');
$(button).trigger('click');
await until(() => script.online_status !== 'no_connection' && !$('.api_button.disabled').length);
tick('#streaming_kobold', args.stream);
return script.online_status;
"""
_START_CHAT = """
await fetch('/api/characters/create', {
    method: 'POST', headers: context.getRequestHeaders(), body: JSON.stringify(args),
});
await context.getCharacters();
await until(() => !script.isChatSaving);
await context.selectCharacterById(script.characters.findIndex(c => c.name === args.ch_name));
"""
_IMPORT_CARD = """
const form = new FormData();
form.append('avatar', new File([Uint8Array.from(atob(args.data), c => c.charCodeAt(0))], 'card'));
form.append('file_type', args.form);
const headers = context.getRequestHeaders({omitContentType: true});
const answer = await (await fetch('/api/characters/import', {method: 'POST', headers, body: form})).json();
await context.getCharacters();
const number = script.characters.findIndex(c => c.avatar === answer.file_name + '.png');
if (args.opens) await context.selectCharacterById(number);
return script.characters[number].data;
"""
_TYPE_MESSAGE = """
$('#send_textarea').val(args.text)[0].dispatchEvent(new Event('input', {bubbles: true}));
"""
_GENERATE_AND_STOP = """
let finished = false;
const generation = context.generate('normal').finally(() => { finished = true; });
await until(() => finished || script.streamingProcessor?.result.length >= args.characters);
if (finished) throw new Error('The reply ended before Stop could be pressed.');
$('#mes_stop').trigger('click');
await generation;
"""
_USE_VECTORS = """
$('#vectors_source').val(args.source).trigger('change');
for (const name of ['protect', 'insert', 'query']) $(`#vectors_${name}`).val(1).trigger('input');
$('#vectors_enabled_chats').prop('checked', args.enabled).trigger('input');
"""
_STORE_VECTORS = """
$('#vectors_vectorize_all').trigger('click');
await until(() => $('#vectorize_progress').css('display') === 'none');
"""
_CAPTION = """
Object.assign(context.extensionSettings.caption, {source: 'multimodal', multimodal_api: args.api});
const mesId = context.chat.findIndex(message => message.extra?.media?.length);
const command = `/caption quiet=true mesId=${mesId} ${args.question}`;
return (await context.executeSlashCommandsWithOptions(command)).pipe;
"""
_WAIT_UNTIL_IDLE = """
const groups = await import('/scripts/group-chats.js');
await until(() => !(script.is_send_press || groups.is_group_generating) && context.swipe.state() === 'none');
"""
_EDIT_MESSAGE = """
const message = context.chat.at(args.at);
message.mes = args.text;
if (message.swipes) message.swipes[message.swipe_id ?? 0] = args.text;
await context.saveChat();
await context.reloadCurrentChat();
"""
_DESCRIBE = """
const {avatar} = script.characters.find(c => c.name === args.name), {description} = args;
const body = JSON.stringify({avatar, description, data: {description}});
await fetch('/api/characters/merge-attributes', {method: 'POST', headers: context.getRequestHeaders(), body});
await script.getOneCharacter(avatar);
"""
_USE_LORE = """
const lore = await import('/scripts/world-info.js'), data = {entries: {}};
for (const fields of args.entries) Object.assign(lore.createWorldInfoEntry('Lore', data), fields);
await lore.saveWorldInfo('Lore', data, true);
await lore.updateWorldInfoList();
await context.executeSlashCommandsWithOptions('/world state=on silent=true Lore');
"""
_START_GROUP = """
const members = args.names.map(name => script.characters.find(c => c.name === name).avatar);
const chat = args.names.join(), fields = {name: chat, members, chat_id: chat, chats: [chat], disabled_members: []};
const body = JSON.stringify({...fields, activation_strategy: args.order, generation_mode: 0});
const {id} = await (await fetch('/api/groups/create', {method: 'POST', headers: context.getRequestHeaders(), body})).json();
await context.getCharacters();
await (await import('/scripts/group-chats.js')).openGroupById(id);
"""
_SET_KEY = """
const {writeSecret} = await import('/scripts/secrets.js');
for (const kind of ['koboldcpp', 'llamacpp', 'generic', 'custom']) await writeSecret(`api_key_${kind}`, args.key);
"""
_READ_CHAT = """
return context.chat.map(message => ({
    name: message.name,
    is_user: message.is_user,
    text: message.mes,
    reasoning: message.extra?.reasoning ?? '',
    swipes: message.swipes ?? [],
}));
"""


@dataclass(frozen=True)
class Message:
    name: str
    is_user: bool
    text: str
    reasoning: str
    swipes: list[str]


@dataclass(frozen=True)
class Toast:
    kind: str  # "error", "warning", "info" or "success"
    title: str
    text: str


def missing_tools() -> str | None:
    missing = [tool for tool in ("node", "npm", "chromium") if shutil.which(tool) is None]
    return f"SillyTavern needs {', '.join(missing)} on PATH" if missing else None


class Tavern:
    page: Page

    def __init__(self, folder: Path, *, with_extension: bool = False) -> None:
        self._folder, self._with_extension = folder.resolve(), with_extension
        self.log_file = self._folder / "server.log"
        self.user_folder = self._folder / "data/default-user"
        # One entry per generation. SillyTavern falls back to a blocking request without a word.
        self.streamed: list[bool] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            url = _start_server(self._folder, stack, with_extension=self._with_extension)
            self.page = _open_page(stack)
            self.page.on("request", self._record_generation)
            self.page.goto(url)
            self.page.wait_for_function("() => !!window.SillyTavern?.getContext")
            self._run(_RECORD_TOASTS)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def connect(
        self, mode: str, url: str, *, stream: bool = True, context: int = 2048, response: int = 48
    ) -> str:
        """Connect to a server's root URL and return the status shown, usually the model's name."""
        settings = {"stream": stream, "context": context, "response": response}
        return self._run(_CONNECT, CONNECT_SECONDS, mode=mode, url=url.rstrip("/"), **settings)

    def set_key(self, key: str) -> None:
        """For each kind of connection."""
        self._run(_SET_KEY, key=key)

    def use_chatml(self) -> None:
        self.use_format("ChatML")

    def use_format(self, name: str | None) -> None:
        """An instruct template and its context template, or with None, plain names."""
        self._slash(
            f"/instruct-on | /instruct {name} | /context {name}"
            if name
            else "/instruct-off | /context Default"
        )

    def use_lore(self, entries: list[dict[str, Any]]) -> None:
        self._run(_USE_LORE, entries=entries)

    def start_group(self, names: list[str], order: str = "list") -> None:
        """In list order its members all answer. In pooled order, one does."""
        self._run(_START_GROUP, names=names, order=_GROUP_ORDERS.index(order))

    def describe(self, name: str, description: str) -> None:
        self._run(_DESCRIBE, name=name, description=description)

    def edit(self, at: int, text: str) -> None:
        self._run(_EDIT_MESSAGE, at=at, text=text)

    def delete(self, at: int) -> None:
        self._slash(f"/cut {at}")

    def generate(self, kind: str) -> None:
        self._run("await context.generate(args.kind);" + _WAIT_UNTIL_IDLE, kind=kind)

    def start_chat(self, name: str, description: str, greeting: str) -> None:
        """Create a character, whose name must be new, and open its chat."""
        self._run(_START_CHAT, ch_name=name, description=description, first_mes=greeting)

    def import_card(self, raw: bytes, form: str, *, opens: bool = False) -> dict[str, Any]:
        """Gives the card as SillyTavern has read it."""
        return self._run(_IMPORT_CARD, data=base64.b64encode(raw).decode(), form=form, opens=opens)

    def send(self, text: str) -> None:
        self._run(_TYPE_MESSAGE + "await context.generate('normal');" + _WAIT_UNTIL_IDLE, text=text)

    def type(self, text: str, seconds_a_letter: float = 0) -> None:
        self.page.focus("#send_textarea")
        started = time.monotonic()
        for number, letter in enumerate(text, 1):
            self.page.keyboard.type(letter)
            self.page.wait_for_timeout(
                1000 * max(0, started + number * seconds_a_letter - time.monotonic())
            )

    def press_send(self) -> None:
        self._run("await context.generate('normal');" + _WAIT_UNTIL_IDLE)

    def run(self, code: str, **args: object) -> Any:
        """JavaScript, which can use `context`, `script`, `sleep`, `until` and `args`."""
        return self._run(code, **args)

    def send_and_stop(self, text: str, after_characters: int = 1) -> None:
        """Press Stop once that much of the reply has streamed in."""
        code = _TYPE_MESSAGE + _GENERATE_AND_STOP + _WAIT_UNTIL_IDLE
        self._run(code, text=text, characters=after_characters)

    def set_note(self, text: str, depth: int) -> None:
        self._slash(f"/note {text} | /note-depth {depth} | /note-position chat | /note-frequency 1")

    def add_message(self, text: str) -> None:
        """As the user, with no reply."""
        self._slash(f"/send {text}")

    def use_vector_storage(self, source: str, *, enabled: bool = True) -> None:
        """Stores the chat. Each turn then recalls the one message that is most like the last."""
        self._run(_USE_VECTORS + _STORE_VECTORS * enabled, source=source, enabled=enabled)

    def attach(self, png: bytes) -> None:
        """To the next message that is sent."""
        file = {"name": "picture.png", "mimeType": "image/png", "buffer": png}
        self.page.set_input_files("#file_form_input", file)

    def caption(self, api: str, question: str) -> str:
        """Of the chat's first picture."""
        return self._run(_CAPTION, api=api, question=question)

    def swipe(self) -> None:
        self._slash("/swipe direction=right await=true")
        self._run(_WAIT_UNTIL_IDLE)

    def chat(self) -> list[Message]:
        return [Message(**message) for message in self._run(_READ_CHAT)]

    def take_toasts(self) -> list[Toast]:
        """The notifications shown since the last call."""
        return [Toast(**toast) for toast in self._run("return toasts.splice(0);")]

    def _slash(self, command: str) -> None:
        self._run("await context.executeSlashCommandsWithOptions(args.command);", command=command)

    def _run(self, code: str, seconds: int = ACTION_SECONDS, /, **args: object) -> Any:
        # Playwright's own timeout does not cover evaluate().
        function = f"""async args => {{
            const context = SillyTavern.getContext(), script = await import('/script.js');
            const sleep = ms => new Promise(wake => setTimeout(wake, ms));
            const until = async test => {{ while (!test()) await sleep(20); }};
            const deadline = sleep({seconds * 1000}).then(() => {{
                throw new Error('SillyTavern did not finish in {seconds} seconds.');
            }});
            return Promise.race([(async () => {{ {code} }})(), deadline]);
        }}"""
        return self.page.evaluate(function, args)

    def _record_generation(self, request: Request) -> None:
        if request.url.endswith("/generate") and "/tapster/ahead" not in (request.post_data or ""):
            body = request.post_data_json or {}
            self.streamed.append(bool(body.get("stream") or body.get("streaming")))


def installed() -> Path:
    quick_suite.refuse("npm")
    command = [shutil.which("npm") or "npm", "install", f"sillytavern@{VERSION}", "--prefix"]
    prefix = made_once(
        f"sillytavern-{VERSION}", lambda staged: subprocess.run([*command, staged], check=True)
    )
    return prefix / "node_modules" / "sillytavern"


def _start_server(folder: Path, stack: ExitStack, *, with_extension: bool) -> str:
    package = installed()
    data, config, log = folder / "data", folder / "config.yaml", folder / "server.log"
    _write_settings(package, data / "default-user")
    if with_extension:
        (data / "default-user/chats").mkdir()
        extension.install(data)
    config.write_text(SERVER_CONFIG)
    if WEBPACK_CACHE.exists():
        shutil.copytree(WEBPACK_CACHE, data / "_webpack")

    port = _free_port()
    server = subprocess.Popen(
        ["node", "server.js", "--configPath", config, "--dataRoot", data, "--port", str(port)],
        cwd=package,
        stdin=subprocess.DEVNULL,
        stdout=stack.enter_context(log.open("w")),
        stderr=subprocess.STDOUT,
    )
    stack.callback(server.wait)
    stack.callback(server.kill)
    url = f"http://127.0.0.1:{port}"
    _wait_for_server(server, url, log)
    _keep_webpack_cache(data / "_webpack")
    return url


def _write_settings(package: Path, user_folder: Path) -> None:
    settings = json.loads((package / "default/content/settings.json").read_bytes())
    # The stock API is AI Horde, which would go online.
    settings.update(firstRun=False, username="User", main_api="textgenerationwebui")
    settings["power_user"].update(auto_connect=False, reduced_motion=True)
    user_folder.mkdir(parents=True)
    (user_folder / "settings.json").write_text(json.dumps(settings))


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_for_server(server: subprocess.Popen[bytes], url: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while server.poll() is None and time.monotonic() < deadline:
            try:
                client.get(f"{url}/version")
                return
            except httpx2.TransportError:
                time.sleep(0.25)
    raise RuntimeError(f"SillyTavern did not start:\n{log.read_text(errors='replace')[-2000:]}")


def _keep_webpack_cache(built: Path) -> None:
    # Bundling is most of a first start. Under Docker the bundle stays in the package instead.
    if built.exists():
        made_once(WEBPACK_CACHE.name, lambda staged: shutil.copytree(built, staged))


def _open_page(stack: ExitStack) -> Page:
    playwright = stack.enter_context(sync_playwright())
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS
    )
    stack.callback(browser.close)
    page = browser.new_page(viewport={"width": 1100, "height": 700})
    page.set_default_timeout(ACTION_SECONDS * 1000)
    page.route(
        lambda url: urlsplit(url).hostname not in LOOPBACK_HOSTS, lambda route: route.abort()
    )
    return page
