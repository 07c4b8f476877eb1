import base64
import io
import json
import struct
import zipfile
import zlib

import pytest
from hypothesis import strategies as st
from PIL import Image

from tapster.cli.main import main
from tapster.native.events import Text
from tapster.presets.files.cards import read_card
from tapster.presets.files.errors import BadFile
from tapster.presets.files.lorebooks import read_lorebook
from tapster.presets.replies.reader import ReplyReader
from tests.support.fuzzing import refused_or, results, with_wrong_bytes
from tests.support.importing import import_file

FIELDS = {"name": "Zoë 猫", "description": "Steers.", "first_mes": "Grüß dich."}
V2 = {"spec": "chara_card_v2", "data": {**FIELDS, "extensions": {"other": [1]}, "odd": "kept"}}


def picture():
    saved = io.BytesIO()
    Image.new("RGB", (4, 4), "red").save(saved, "PNG")
    return saved.getvalue()


def chunk(kind, keyword, payload):
    text = (
        base64.b64encode(json.dumps(payload, ensure_ascii=False).encode())
        if isinstance(payload, dict)
        else payload
    )
    body = {
        "tEXt": text,
        "zTXt": b"\0" + zlib.compress(text),
        "iTXt": b"\1\0\0\0" + zlib.compress(text),
    }
    data = kind.encode() + keyword.encode() + b"\0" + body[kind]
    return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))


def png(*chunks, late=False):
    raw = picture()
    at = raw.index(b"IEND" if late else b"IDAT") - 4
    return raw[:at] + b"".join(chunks) + raw[at:]


def charx(card):
    saved = io.BytesIO()
    icon = {"type": "icon", "name": "main", "uri": "embeded://a/main.png"}
    with zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(
            "card.json", json.dumps({"spec": "chara_card_v3", "data": {**card, "assets": [icon]}})
        )
        archive.writestr("a/main.png", picture())
    return saved.getvalue()


@pytest.fixture
def take(home):
    return lambda content, name="file", **options: import_file(
        home.write(f"../{name}", content), home.library, **options
    )


ODD = {"personality": None, "scenario": ["x"], "character_book": {"entries": None}, "tags": ""}
ODD["extensions"] = {"depth_prompt": {"prompt": "", "depth": ""}, "unknown": {}}
CARDS = {
    "V1": FIELDS,
    "Pygmalion": {"char_name": "Zoë 猫", "char_persona": "Steers.", "char_greeting": "Grüß dich."},
    "V2 over stale copies": {"name": "Old", "description": "Old", **V2},
    "V3 with odd fields": {"spec": "chara_card_v3", "data": FIELDS | ODD},
    "BOM and capitals": b"\xef\xbb\xbf"
    + json.dumps({k.upper(): v for k, v in FIELDS.items()}).encode(),
    "CHARX": charx(FIELDS),
    "CHARX behind a picture": picture() + charx(FIELDS),
    "ccv3 over chara": png(chunk("tEXt", "ccv3", V2), chunk("tEXt", "chara", {"name": "Old"})),
    **{
        f"{kind}, late={late}": png(chunk(kind, "Chara", V2), late=late)
        for kind in ("tEXt", "zTXt", "iTXt")
        for late in (False, True)
    },
}


@pytest.mark.parametrize("content", CARDS.values(), ids=CARDS)
def test_every_form_of_card_gives_the_same_character(home, take, content):
    imported = take(content)

    prompt = home.prompt(("user", "Hi"), model="character/Zoë 猫")
    assert "Write Zoë 猫's next reply" in prompt and "Steers." in prompt and "Grüß dich." in prompt
    has_picture = isinstance(content, bytes) and content.startswith((b"\x89PNG", b"PK"))
    assert ("cards/zoë-猫.png" in imported.files) == has_picture


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (picture(), "holds no card"),
        (png(chunk("zTXt", "chara", b"A" * 2**26)), "past a limit"),
        (png(chunk("tEXt", "chara", V2))[:60], "damaged"),
        (b"name = 1", "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        ({"colour": "red"}, "no card, lorebook"),
        ({"name": "left-pad", "description": "Pads.", "version": "1.3.0"}, "no card, lorebook"),
        ({"name": "Us", "members": ["Ann.png"], "chat_metadata": {}}, "no card, lorebook"),
        ({"temperature": 1, "repetition_penalty": 2.8, "phrase_rep_pen": "off"}, "NovelAI"),
        ({"entries": [{"url": "a"}]}, "no card, lorebook"),
        ({"first_mes": "Hi"}, "has no name"),
        ({"temp": "hot", "top_k": 1}, "temperature: "),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_is_named_and_stores_nothing(home, take, content, said):
    with pytest.raises(BadFile, match=said):
        take(content)

    assert not list(home.folder.rglob("*"))


def test_a_damaged_file_is_read_or_refused(home, take):
    files = [CARDS["CHARX"], CARDS["zTXt, late=True"], json.dumps(V2).encode()]

    seen = results(
        st.sampled_from(files).flatmap(with_wrong_bytes),
        refused_or(lambda raw: take(raw, replace=True), BadFile),
    )

    assert seen["refused"] > 50 and seen["taken"]


def test_the_commands_report_refuse_to_overwrite_and_export_everything(home, tmp_path, capsys):
    def run(*words):
        status = main([*map(str, words), "--data-dir", str(home.folder)])
        return status, "".join(capsys.readouterr())

    card = home.write("../card.png", png(chunk("tEXt", "chara", V2)))
    other = home.write("../other.json", FIELDS | {"description": "Rows."})

    status, said = run("import", tmp_path / "absent.json", card)
    assert status == 1 and "absent.json" in said and "a V2 card (PNG) of 'Zoë 猫'" in said
    edited = home.write("characters/zoë-猫.toml", 'card = "zoë-猫"\nusr = 1')
    assert run("import", card)[0] == 0
    status, said = run("import", other)
    assert status == 1 and "--force" in said

    assert run("export", "Zoë 猫", tmp_path / "out.png")[0] == 0
    assert run("export", "Zoë 猫", tmp_path / "out.png")[0] == 1
    assert run("import", tmp_path / "out.png", "--name", "copy")[0] == 0
    assert run("export", "copy", tmp_path / "out.json")[0] == 0
    assert json.loads((tmp_path / "out.json").read_bytes()) == V2

    assert run("import", other, "--force")[0] == 0
    assert (
        read_card(json.loads((home.folder / "cards/zoë-猫.json").read_bytes())).description
        == "Rows."
    )
    assert "usr" in edited.read_text(encoding="utf-8")
    listed = run("list")[1]
    assert "  copy\n" in listed and "zoë-猫  UNUSABLE: usr is not a key here" in listed


def test_a_sillytavern_sampler_preset_serves_and_names_what_has_no_effect(home, take):
    preset = {
        "temp": "1.3",
        "top_k": 5,
        "freq_pen": 0.2,
        "dynatemp": True,
        "min_temp": 1,
        "max_temp": 2,
    }
    preset |= {
        "dry_sequence_breakers": '["\\n"]',
        "sampler_order": [5, 6, 0],
        "samplers": ["top_k"],
    }
    preset |= {"banned_tokens": '[1, 2]\n"a b"\nc', "logit_bias": [{"text": "x", "value": -1}]}

    imported = take(
        preset | {"num_beams": 4, "skew": 0, "grammar_string": "root", "novel": 1}, "My Mix.json"
    )

    home.write("characters/default.toml", 'sampler = "My Mix"')
    sampling = home.prepare(prompt="a").request.sampling
    assert imported.no_effect == ["num_beams", "grammar_string", "novel"]
    assert (sampling.temperature, sampling.dynatemp_range, sampling.frequency_penalty) == (
        1.5,
        0.5,
        0.2,
    )
    assert sampling.order.index("temperature") < sampling.order.index("top_k")
    assert sampling.logit_bias == ((" x", -1), (1, None), (2, None))
    assert (sampling.banned_phrases, sampling.dry_breakers) == (("a b", "c"), ("\n",))


def test_an_instruct_and_a_context_template_make_one_format(home, take):
    instruct = {
        "name": "Mine",
        "input_sequence": "# {{name}}",
        "output_sequence": "## {{name}}",
        "wrap": True,
    }
    take(instruct | {"last_output_sequence": "## Now {{name}}", "names_behavior": "none"})
    take(
        {
            "name": "Mine",
            "story_string": "{{#if description}}({{description}}){{/if}}",
            "chat_start": "***",
        }
    )
    home.write(
        "characters/default.toml", 'format = ["mine", "mine-context"]\nname = "Ann"\nuser = "Bo"'
    )

    request = home.prepare(("system", "Card"), ("assistant", "Hi"), ("user", "Yo")).request

    assert request.prompt == ("(Card)\n***\n## Ann\nHi\n# Bo\nYo\n## Now Ann\n",)
    assert request.stop == ("\n# Bo", "\n## Ann", "\n## Now Ann", "\nBo:")


def test_real_files_import_and_serve(home, samples):
    files = sorted([*samples.glob("*.json"), *samples.glob("*.png")])
    found = [import_file(path, home.library).what for path in files]
    home.write(
        "characters/default.toml",
        'format = ["simple-proxy-for-tavern", "simple-proxy-for-tavern-context"]\n'
        'lorebooks = "lorebook-eldoria"\nsampler = "sampler-kobold-storywriter"',
    )

    seraphina = home.prepare(("user", "Who are the Shadowfangs?"), model="character/seraphina")

    kinds = [
        "V2 card",
        "V3 card",
        "context",
        "instruct",
        "instruct",
        "lorebook",
        "sampler",
        "sampler",
        "simple-proxy",
    ]
    assert [kind in what for kind, what in zip(kinds, found, strict=True)] == [True] * 9
    assert seraphina.request.prompt[0].startswith("## Seraphina\n")
    assert seraphina.request.prompt[0].endswith("creative):\n#### Seraphina:\n")
    assert seraphina.request.sampling.penalty_slope == 0.2
    assert home.prompt(("user", "Hi"), model="character/nora-bennett").endswith("#### Nora:\n")


def test_a_lorebook_reads_alike_however_its_numbers_are_written():
    entries = {"10": {"content": "b", "role": "2"}, "9": {"content": "a", "role": 1.0}}

    read = read_lorebook({"entries": entries})

    assert [(entry.content, entry.role) for entry in read] == [("a", "user"), ("b", "assistant")]


def test_an_import_does_not_hide_a_file_that_is_spelled_differently(home, take):
    home.write("characters/Zoë 猫.toml", "[sampling]\nmax_tokens = 9")

    take(FIELDS)

    assert home.prepare(prompt="a", model="character/zoë-猫").request.max_tokens == 9


OLD_INSTRUCT = {
    "name": "Old",
    "system_sequence": "<s>",
    "system_suffix": "</>\n",
    "wrap": True,
    "names": True,
}
OLD_INSTRUCT |= {"input_sequence": "<u>", "output_sequence": "<a>", "separator_sequence": "</a>\n"}
OLD_CONTEXT = {
    "name": "Old",
    "story_string": "<s>\n{{#if system}}\n{{system}}\n{{/if}}\n{{trim}}</>",
}


@pytest.mark.parametrize(
    "header", [{}, {"story_string_prefix": "<s>", "story_string_suffix": "</>\n"}]
)
def test_older_templates_give_one_header_and_keep_their_system_prompt(home, take, header):
    take(OLD_INSTRUCT | header | {"system_prompt": "Be {{char}}."})
    take(OLD_CONTEXT)
    home.write("cards/ann.json", {"name": "Ann", "first_mes": "Ho."})
    home.write("characters/ann.toml", 'card = "ann"\nformat = ["old", "old-context", "old-prompt"]')

    assert home.prompt(("user", "Hi"), model="character/ann") == (
        "<s>\nBe Ann.</>\n<a>\nAnn: Ho.</a>\n<u>\nUser: Hi\n<a>\nAnn:"
    )


def test_a_master_export_is_stored_part_by_part(home, take):
    master = {
        "instruct": OLD_INSTRUCT,
        "context": OLD_CONTEXT,
        "sysprompt": {"name": "Mine", "content": "Be brief.", "post_history": "Go on."},
        "preset": {"name": "Mine", "temp": 0.3, "top_k": 4},
        "reasoning": {"name": "Mine", "prefix": "[T]\n", "suffix": "\n[/T]", "separator": "\n"},
        "srw": {"value": "*", "show": True},
    }
    imported = take(master)
    formats = '["mine-prompt", "mine-reasoning"]'
    home.write(
        "characters/ann.toml", f'card = "pell-hartwick"\nsampler = "mine"\nformat = {formats}'
    )

    prepared = home.prepare(("user", "Hi"), model="character/ann")

    (prompt,), reader = prepared.request.prompt, ReplyReader(prepared.reply_format)
    assert len(imported.files) == 5 and "Start Reply With" in imported.report
    assert prompt.startswith("<|im_start|>system\nBe brief.") and "Go on." in prompt
    assert prepared.request.sampling.temperature == 0.3
    parts = reader.read(Text("[T]Hm.[/T]Yes.", ()))
    assert [(part.text, part.is_reasoning) for part in parts] == [("Hm.", True), ("Yes.", False)]


NOVELAI = {"lorebookVersion": 5, "entries": [{"keys": ["otter"], "text": "LORE", "displayName": "O", "contextConfig": {"budgetPriority": 7}}, {"keys": ["otter"], "text": "Off", "enabled": False}]}  # fmt: skip


@pytest.mark.parametrize(
    "book",
    [
        NOVELAI,
        png(chunk("tEXt", "naidata", NOVELAI)),
        {"kind": "memory", "name": "B", "description": "", "entries": [{"keywords": ["otter"], "entry": "LORE", "name": "O", "weight": 7, "priority": 1}]},
        {"type": "risu", "ver": 1, "data": [{"key": "eel, otter", "content": "LORE", "comment": "O", "insertorder": 7}]},
        {"entries": {"0": {"key": ["otter"], "keys": ["stale"], "content": "LORE", "comment": "O", "order": 7, "depth": 4, "extensions": {"depth": 9}}}},
        [{"key": ["otter"], "content": "LORE", "comment": "O", "insertion_order": 7, "enabled": True}],
    ],
    ids=["NovelAI", "NovelAI PNG", "Agnai", "RisuAI", "world info from a card", "JanitorAI"],
)  # fmt: skip
def test_other_programs_lorebooks_fire(home, take, book):
    assert take(book, "book").what == "a lorebook with 1 active entry"
    home.write("characters/default.toml", 'lorebooks = "book"')

    (entry,) = home.prepare(("user", "An otter.")).lore

    assert (entry.content, entry.comment, entry.order, entry.depth) == ("LORE", "O", 7, 4)


def test_a_section_of_a_master_export_that_is_not_read_is_named(take):
    imported = take({"instruct": OLD_INSTRUCT, "preset": {"novel": 1}})

    assert imported.no_effect == ["its unreadable preset section"]


def test_a_backyard_archive_becomes_a_card_and_names_what_is_left(home, take):
    files = {
        "manifest.json": {"characters": ["characters/1/character.json"], "scenarios": ["scenarios/a.json"]},
        "characters/1/character.json": {"name": "Ida", "persona": "{character} rows.", "loreItems": [{"key": "oar, boat", "value": "LORE"}], "images": [{"path": "images/a.png"}]},
        "scenarios/a.json": {"narrative": "Fog.", "firstMessages": [{"text": "Hi, {user}."}], "messages": [{}]},
    }  # fmt: skip
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        for name, document in files.items():
            archive.writestr(name, json.dumps(document))
        archive.writestr("characters/1/images/a.png", picture())

    imported = take(saved.getvalue(), "Ida.byaf")

    prompt = home.prompt(("user", "A boat!"), model="character/ida")
    assert all(text in prompt for text in ("Ida rows.", "Fog.", "Hi, User.", "LORE"))
    assert "cards/ida.png" in imported.files and "Left out: its chats." in imported.report
    assert "with 1 lore entry." in imported.report


@pytest.mark.parametrize(("form", "has_portrait"), [("AVIF", True), ("TIFF", False)])
def test_an_icon_is_used_or_its_loss_is_named(take, form, has_portrait):
    Image.new("RGB", (32, 32), "red").save(icon := io.BytesIO(), form)
    card = FIELDS | {"assets": [{"type": "icon", "name": "main", "uri": "embeded://i"}]}
    with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
        archive.writestr("card.json", json.dumps({"spec": "chara_card_v3", "data": card}))
        archive.writestr("i", icon.getvalue())

    imported = take(saved.getvalue())

    assert ("cards/zoë-猫.png" in imported.files) == has_portrait
    assert ("no portrait here" in imported.report) != has_portrait


@pytest.mark.parametrize(
    ("content", "name", "said"),
    [
        (png(chunk("tEXt", "chara", b"rcc||rccv1||x")), "a.png", "RisuAI"),
        (b"RIFF0000WEBPVP8 ", "a.webp", "download the PNG"),
        (b"name: Ida", "a.yaml", "YAML"),
        (b"GGUF", "a.gguf", "Models screen"),
    ],
    ids=range(4),
)
def test_a_sound_form_that_is_not_read_is_named_with_a_remedy(take, content, name, said):
    with pytest.raises(BadFile, match=said):
        take(content, name)
