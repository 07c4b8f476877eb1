"""Macros, lore, templates and cards give here what they give in a real SillyTavern."""

import json
import os

import pytest
from hypothesis import strategies as st

from tapster.native.chat import Message
from tapster.presets.building.js_regex import compile_key
from tapster.presets.building.macros import expand
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.files.schema import AuthorsNote
from tapster.presets.managing.exporting import export_character
from tapster.presets.request import Request
from tests.presets.test_managing import PYGMALION, edit, take
from tests.support.fuzzing import made_of, results
from tests.support.server import tapster
from tests.support.sillytavern import Tavern, missing_tools

pytestmark = pytest.mark.slow

CARD = {
    "name": "Maren",
    "description": "{{char}} steers.\nShe knows <USER>.",
    "personality": "Steady",
    "scenario": "A barge",
    "first_mes": "Morning.",
    "mes_example": "<START>\n{{user}}: Rain?\n{{char}}: Soon.\n<START>\n{{char}}: Hm.",
    "post_history_instructions": "Stay in character.",
    "extensions": {"depth_prompt": {"prompt": "She is tired.", "depth": 2, "role": "system"}},
}
USE_BOOK = """
const lore = await import('/scripts/world-info.js');
const useBook = async entries => {
    const full = entries.map((entry, uid) => [uid, {...lore.newWorldInfoEntryTemplate, ...entry, uid}]);
    lore.worldInfoCache.set('book', {entries: Object.fromEntries(full)});
    lore.selected_world_info.splice(0, Infinity, 'book');
    script.chat_metadata.timedWorldInfo = {};
};
"""


@pytest.fixture(scope="module")
def tavern(tmp_path_factory):
    if (reason := missing_tools()) and not os.environ.get("CI"):
        pytest.skip(reason)
    with Tavern(tmp_path_factory.mktemp("tavern")) as running:
        # Its estimate, which needs no server.
        running._run("context.powerUserSettings.tokenizer = 0;")
        card = {"spec": "chara_card_v2", "spec_version": "2.0", "data": CARD}
        running.import_card(json.dumps(card).encode(), "json", opens=True)
        yield running


MACROS = [
    "{{CHAR}} <bot> {{ user }} <GROUP> {{unknown}} {{unknown::{{char}}}} {{{char}}} {{char",
    "a\n\n{{trim}}\nb{{newline::2}}{{space}}{{// note {{char}}}}c{{noop}} \\{\\{char\\}\\}",
    "{{setvar::x::1}}{{#if {{getvar::x}}}} yes {{/if}}|{{#if {{getvar::y}}}}no{{/if}}|{{/if}}",
    "{{if personality}}\n  a\n    b\n{{else}}c{{/if}}{{if !scenario}}d{{else}} e {{/if}}{{if::off::f}}",
    "{{if 1}}a{{if 0}}b{{else}}c{{/if}}{{else}}{{setvar::z::1}}{{/if}}{{hasvar::z}}{{if .z}}d{{/if}}",
    "{{setvar::n::1.50}}{{incvar::n}} {{addvar::n::2}}{{getvar::n}} {{decvar::m}} {{addvar::n::x}}{{getvar::n}}",
    "{{.a = 5}}{{.a++}} {{.a += 2}}{{.a -= 1}}{{.a}} {{.a > 6}} {{.a == 7}} {{.a != 7}} {{.b || c}} {{.b ??= d}}{{.b}}",
    "{{setglobalvar::g::{{char}}}}{{$g}} {{getglobalvar::g}} [{{getvar::g}}] {{flushglobalvar::g}}{{hasglobalvar::g}}",
    "{{setvar long}}\n  one\n  two\n{{/setvar}}{{getvar long}} {{trim}} t {{/trim}} {{//}}gone{{///}}",
    "{{random:a}} {{random::{{user}}::{{user}}}} {{pick: a\\,b }} {{roll 3d1+2}} {{roll:x}} {{reverse:{{char}}}}",
    '{{charPersonality}} {{scenario}} {{notChar}} {{lastCharMessage}} {{banned "x"}}{{comment y}}{{outlet::none}}',
    "{{setvar::q}} {{getvar}} {{char::x}} {{if a}} {{}} {{1}} {{else}} }}",
]


def test_macros(tavern):
    code = "return args.texts.map(t => (script.chat_metadata.variables = {}, script.substituteParams(t)));"
    values = {"char": "Maren", "user": "User", "group": "Maren", "notchar": "User"}
    values |= {"personality": "Steady", "scenario": "A barge", "lastcharmessage": "Morning."}

    assert [expand(text, values) for text in MACROS] == tavern._run(code, texts=MACROS)


def test_regex_keys(tavern):
    bits = ["a", "B", "水", "é", ".", "[^]", "[]", "[a-c]", "[^\\d]", "[\\W]", "[[]", "\\u{6C34}", "\\u6C34", "\\w", "\\W", "\\d", "\\b", "\\s", "\\n", "\\x41", "\\cJ", "\\/", "^", "$", "|", "(a)", "(?<n>a)\\k<n>", "(?<=a)", "(?!b)", "a*", "b+?", "a{2}", "\\p{L}"]  # fmt: skip
    flags = st.sampled_from(["", "i", "u", "mu", "s", "y", "gi"])
    # Gathered first, since each question to the browser takes long.
    keys = list(results(st.tuples(made_of(bits, 1, 3), flags), "/{0[0]}/{0[1]}".format, 600))
    keys += [
        "/a/b/",
        "/(?i)a/",
        "/a++/",
        "/(?P<n>a)/",
        "/\\A/",
        "/a{,2}/",
        "/a{e<=1}/",
        "/(/",
        "/\\ud83e\\udd8a/",
    ]
    texts = ["", "aa", "ab\n", "B水", "é", "x\nA/", "٣[", "a{,2}", "u{6C34}p{L}", "a🦊"]
    code = """const lore = await import('/scripts/world-info.js');
        return args.keys.map(key => args.texts.map(text => lore.parseRegexFromString(key)?.test(text) ?? null));"""

    def matches(key):
        try:
            pattern = compile_key(key)
        except ValueError:
            pattern = None
        return [pattern and bool(pattern.search(text)) for text in texts]

    theirs = dict(zip(keys, tavern._run(code, keys=keys, texts=texts), strict=True))
    # Two groups may share a name here, and the fox is one character here and two there.
    compared = {key: found for key, found in theirs.items() if key.count("<n>a") < 2}
    differing = {
        key: (matches(key), found)
        for key, found in compared.items()
        if matches(key)[:-1] != found[:-1]
    }
    assert differing == {} and matches(keys[-1])[-1] and len(compared) > 400


WORDS = ["otter", "heron", "weir", "mill", "reed", "eel"]


def random_entry(chance, number):
    def words(most):
        return chance.sample(WORDS, chance.randint(1, most))

    options = {
        "constant": True,
        "keysecondary": words(2),
        "selectiveLogic": chance.randrange(4),
        "scanDepth": chance.randrange(4),
        "excludeRecursion": True,
        "preventRecursion": True,
        "delayUntilRecursion": chance.choice([True, 2, 3]),
        "sticky": chance.randint(1, 5),
        "cooldown": chance.randint(1, 5),
        "delay": chance.randint(1, 6),
        "group": chance.choice("gh"),
        "useGroupScoring": True,
        "caseSensitive": True,
        "key": [chance.choice(["/^.User: otter/", "/e{2}/", "Heron", "ree"])],
    }
    # With a priority, no group is left to chance.
    entry = {
        "key": words(2),
        "selective": True,
        "groupOverride": True,
        "order": chance.randrange(4),
    }
    entry["content"] = f"<{number}> {chance.choice([*WORDS, '', '', ''])}".strip()
    return entry | {name: value for name, value in options.items() if chance.random() < 0.2}


def test_lore_over_the_turns_of_a_chat(tavern, home):
    code = (
        USE_BOOK
        + """await useBook(args.entries);
        const found = [];
        for (let length = 1; length <= args.chat.length; length += 2) {
            found.push((await lore.checkWorldInfo(args.chat.slice(0, length).reverse(), 1e5, false)).worldInfoBefore);
        }
        await useBook([]);
        return found;"""
    )
    home.write("characters/maren.toml", 'lorebooks = "book"')

    def compare(chance):
        entries = [random_entry(chance, number) for number in range(8)]
        turns = [
            (("user", "assistant")[n % 2], " ".join(chance.sample([*WORDS, *"abcde"], 2)))
            for n in range(13)
        ]
        chat = [f"{'User' if role == 'user' else 'Maren'}: {text}" for role, text in turns]
        home.write("lorebooks/book.json", {"entries": dict(enumerate(entries))})

        ours = [home.prepare(*turns[:n], model="character/maren").lore for n in range(1, 14, 2)]

        theirs = tavern._run(code, entries=entries, chat=chat)
        assert ["\n".join(entry.content for entry in lore) for lore in ours] == theirs
        return sum(map(len, ours))

    assert sum(results(st.randoms(use_true_random=True), compare, 20).elements()) > 200


PROMPTS = (
    USE_BOOK
    + """await useBook(args.entries);
const settings = context.powerUserSettings, found = {};
const instructs = (await import('/scripts/instruct-mode.js')).instruct_presets;
const contexts = (await import('/scripts/power-user.js')).context_presets;
const earlier = structuredClone([settings.instruct, settings.context]);
$('#max_context').val(8000).trigger('input');
context.chat.push(...args.turns.map(([role, mes]) => ({mes, is_user: role === 'user', name: role === 'user' ? 'User' : 'Maren', extra: {}})));
Object.assign(script.chat_metadata, {note_prompt: 'Dusk.', note_depth: 1, note_position: 1, note_interval: 1, note_role: 0});
$('#extension_floating_prompt').val('Dusk.');
for (const instruct of instructs) {
    const template = contexts.find(each => each.name === instruct.name) ?? contexts.find(each => each.name === 'Default');
    Object.assign(settings.instruct, instruct, {enabled: true});
    Object.assign(settings.context, template);
    context.eventSource.once(context.eventTypes.GENERATE_AFTER_COMBINE_PROMPTS, ({prompt}) => {
        found[instruct.name] = {instruct, template, prompt, system: settings.sysprompt.content};
    });
    await context.generate('normal', {}, true);
}
context.chat.splice(1);
Object.assign(settings.instruct, earlier[0]);
Object.assign(settings.context, earlier[1]);
await useBook([]);
return found;"""
)


def test_every_template_that_it_ships_gives_the_same_prompt(tavern, home):
    turns = [("user", "Hello"), ("assistant", "Hm."), ("user", "An otter!")]
    entries = [{"key": ["otter"], "content": f"P{n}", "position": n, "depth": 2} for n in range(5)]
    entries.append({"key": ["otter"], "content": "As user.", "position": 4, "depth": 2, "role": 1})
    home.write("lorebooks/book.json", {"entries": dict(enumerate(entries))})
    home.write("cards/maren.json", CARD)
    home.write(
        "characters/maren.toml",
        'card = "maren"\nlorebooks = "book"\nformat = ["it", "it-context", "it-prompt"]',
    )
    messages = tuple(
        Message(role=role, content=text) for role, text in [("assistant", "Morning."), *turns]
    )
    request = Request(
        messages=messages, setup=ChatSetup("maren", note=AuthorsNote(text="Dusk.", depth=1))
    )
    found, differing = tavern._run(PROMPTS, turns=turns, entries=entries), {}

    for name, theirs in found.items():
        master = {
            "instruct": theirs["instruct"],
            "context": theirs["template"],
            "sysprompt": {"name": "x", "content": theirs["system"]},
        }
        take(home, master, name="it", replace=True)
        (ours,) = home.build(request).request.prompt
        # A last space is left for the reply's first word to bring.
        if ours != theirs["prompt"].rstrip(" "):
            differing[name] = ours, theirs["prompt"]

    assert differing == {} and len(found) > 30


@pytest.mark.parametrize("form", ["json", "png", "charx"])
def test_an_exported_character_is_read_whole(tavern, home, form):
    take(
        home, {"entries": {"0": {"key": ["otter"], "content": "Bites.", "sticky": 2}}}, "river.json"
    )
    identity = take(home, PYGMALION).character
    edit(home, identity, name="Selene", preset={"lorebooks": ("river",)})

    data = tavern.import_card(export_character(home.library, identity, form).data, form)

    assert (data["name"], data["description"], data["first_mes"]) == ("Selene", "Old.", "Hi.")
    code = (
        "return (await import('/scripts/world-info.js')).convertCharacterBook(args.book).entries;"
    )
    (entry,) = tavern._run(code, book=data["character_book"]).values()
    assert (
        entry.items()
        >= {
            "key": ["otter"],
            "content": "Bites.",
            "sticky": 2,
            "position": 0,
            "disable": False,
        }.items()
    )


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "characters").mkdir()
    (folder / "characters/default.toml").write_text('[sampling]\nlogit_bias = [["a", 100]]')
    (folder / "characters/maren.toml").write_text(
        'reply_prefix = "PRE"\n[sampling]\nmax_tokens = 3'
    )
    with tapster(folder, "--model", tiny_model(), "--ctx-size", 4096, "--threads", 1) as running:
        yield running


@pytest.mark.parametrize("mode", ["chat-custom", "text-koboldcpp"])
def test_a_preset_governs_only_the_characters_new_replies(tavern, server, mode):
    def asked(code):
        tavern._run(
            f"{code}; await until(() => !script.is_send_press); $('#send_textarea').val('');"
        )
        line = [line for line in server.log.splitlines() if "Reply of" in line][-1]
        prompt = server.client.get("/tapster/last-prompt").json()["prompt"]
        return prompt.endswith("PRE"), int(line.split("Reply of ")[1].split()[0])

    tavern.connect(mode, server.url, context=4096, response=20)
    tavern.use_chatml()
    summary = "(await import('/scripts/extensions.js')).extension_settings.memory.prompt"

    assert asked("$('#send_textarea').val('Hello'); await context.generate('normal')") == (True, 3)
    assert asked("await context.generate('impersonate')") == (False, 20)
    assert asked(f"await script.generateQuietPrompt({{quietPrompt: {summary}}})") == (False, 20)
    assert asked("await context.generate('continue')") == (False, 20)
