"""Lorebooks: SillyTavern's world info, the books inside cards, NovelAI's, Agnai's and RisuAI's."""

from enum import IntEnum
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from tapster.native.chat import Role
from tapster.presets.files.lenient import Lenient, Prose, folded, picked
from tapster.presets.settings.forms import Json


class Position(IntEnum):
    BEFORE_CHARACTER = 0
    AFTER_CHARACTER = 1
    BEFORE_NOTE = 2
    AFTER_NOTE = 3
    AT_DEPTH = 4
    BEFORE_EXAMPLES = 5
    AFTER_EXAMPLES = 6
    OUTLET = 7


class Logic(IntEnum):
    ANY = 0
    NOT_ALL = 1
    NONE = 2
    ALL = 3


ROLES = ("system", "user", "assistant")


def split_keys(text: str) -> list[str]:
    """At commas, except for those inside a /regex/."""
    keys: list[str] = []
    pieces, at = text.split(","), 0
    while at < len(pieces):
        end = at
        if pieces[at].lstrip().startswith("/"):
            ends = range(at, min(len(pieces), at + 32))
            end = next((n for n in ends if pieces[n].rstrip().rstrip("gimsuy").endswith("/")), at)
        keys.append(",".join(pieces[at : end + 1]).strip())
        at = end + 1
    return [key for key in keys if key]


def _as_keys(value: Any) -> Any:
    if isinstance(value, str):
        return split_keys(value)
    if not isinstance(value, list | tuple):
        return [value] if isinstance(value, int | float) else value
    return [key for item in value if item is not None and (key := str(item).strip())]


def _as_role(value: Any) -> Any:
    name = str(value).strip().lower().removesuffix(".0")
    return dict(zip("012", ROLES, strict=True)).get(name, name)


def _as_position(value: Any) -> Any:
    return {"before_char": 0, "after_char": 1}.get(str(value).strip().lower(), value)


def _as_percent(value: Any) -> Any:
    return value.replace(",", ".").strip(" %\xa0") if isinstance(value, str) else value


def _as_level(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(str(value).strip().lower(), value)


Keys = Annotated[tuple[str, ...], BeforeValidator(_as_keys)]
Count = Annotated[int, Field(ge=0)]
LooseRole = Annotated[Role, BeforeValidator(_as_role)]


class CharacterFilter(Lenient):
    names: Keys = ()
    isexclude: bool = False


class LoreEntry(Lenient):
    # Its key or its place in its book.
    uid: str = ""
    content: Prose = ""
    comment: Prose = ""
    keys: Keys = ()
    secondary_keys: Keys = ()
    enabled: bool = True
    constant: bool = False
    selective: bool = False
    selective_logic: Logic = Logic.ANY
    order: float = 100
    position: Annotated[Position, BeforeValidator(_as_position)] = Position.BEFORE_CHARACTER
    depth: Count = 4
    role: LooseRole = "system"
    outlet_name: Prose = ""
    probability: Annotated[float, BeforeValidator(_as_percent)] = 100
    use_probability: bool = True
    scan_depth: Count | None = None
    case_sensitive: bool = False
    match_whole_words: bool = True
    exclude_recursion: bool = False
    prevent_recursion: bool = False
    # A level: each opens once those below it call up nothing more.
    delay_until_recursion: Annotated[Count, BeforeValidator(_as_level)] = 0
    ignore_budget: bool = False
    group: Prose = ""
    group_override: bool = False
    group_weight: Annotated[float, Field(ge=0, le=1e9)] = 100
    use_group_scoring: bool = False
    delay: Count = 0
    sticky: Count = 0
    cooldown: Count = 0
    vectorized: bool = False
    # The kinds of request that it is for, such as "normal" or "impersonate". None means all.
    triggers: Annotated[Keys, AfterValidator(lambda kinds: tuple(map(str.lower, kinds)))] = ()
    character_filter: Annotated[CharacterFilter, BeforeValidator(folded)] = CharacterFilter()
    match_persona_description: bool = False
    match_character_description: bool = False
    match_character_personality: bool = False
    match_character_depth_prompt: bool = False
    match_scenario: bool = False
    match_creator_notes: bool = False

    @property
    def title(self) -> str:
        return self.comment or ", ".join(self.keys) or self.content[:40]

    @property
    def groups(self) -> list[str]:
        return [name.strip() for name in self.group.split(",") if name.strip()]


# Each field's other names, folded. World info's come first, as SillyTavern reads only those there.
ENTRY_NAMES: dict[str, tuple[str, ...]] = {
    **{name: () for name in LoreEntry.model_fields if name != "uid"},
    "content": ("text", "entry"),
    "comment": ("name", "displayname"),
    "keys": ("key", "keywords"),
    "secondary_keys": ("keysecondary", "secondkey"),
    "constant": ("alwaysactive",),
    "order": ("insertionorder", "insertorder", "weight", "budgetpriority"),
    "probability": ("activationpercent",),
}


class _Switch(Lenient):
    disable: bool | None = None


def is_card_entry(raw: Json) -> bool:
    top = folded(raw)
    return "keys" in top and not top.keys() & {"key", "text"}


def read_entry(uid: str, raw: Json) -> LoreEntry:
    """As it is written: its decorators are still in its text."""
    top = folded(raw)
    extensions = folded(top.get("extensions"))
    if is_card_entry(raw):
        fields = top | extensions
    else:
        # World info that came out of a card keeps stale copies under these names.
        fields = extensions | folded(top.get("contextconfig")) | top
        fields.pop("keys" if "key" in fields else "", None)
        fields.pop("secondarykeys" if "keysecondary" in fields else "", None)
    values = picked(fields, ENTRY_NAMES) | {"uid": uid}
    if "disable" in top and (disable := _Switch.model_validate(top).disable) is not None:
        values["enabled"] = not disable
    return LoreEntry.model_validate(values)


def _decorated(entry: LoreEntry) -> LoreEntry:
    """Lines such as "@@activate" at the top are instructions, and no part of the text."""
    if not entry.content.startswith("@@"):
        return entry
    lines = entry.content.split("\n")
    count = next((n for n, line in enumerate(lines) if not line.startswith("@@")), len(lines))
    decorators, is_unknown = set(), False
    for line in map(str.strip, lines[:count]):
        # With three signs, it stands in for the one before, should that be unknown.
        if is_unknown or not line.startswith("@@@"):
            decorators.add(line.lstrip("@"))
            is_unknown = line.lstrip("@") not in ("activate", "dont_activate")
    changes: Json = {"content": "\n".join(lines[count:])}
    if "activate" in decorators:
        changes["constant"] = True
    elif "dont_activate" in decorators:
        changes["enabled"] = False
    return entry.model_copy(update=changes)


def entry_list(document: Any) -> Json | list[Any] | None:
    """The very list or table that holds a book's entries."""
    top = folded(document)
    data = top.get("data")
    if str(top.get("type")).strip().lower() == "risu" and isinstance(data, list):
        return data
    entries = top.get("entries", folded(data).get("entries"))
    return entries if isinstance(entries, list | dict) else None


def raw_entries(document: Any) -> dict[str, Json]:
    """By their uids."""
    entries = entry_list(document)
    if entries is None:
        raise ValueError("it has no list of entries")
    if isinstance(entries, dict):
        # By their numbers, as JavaScript lists them, whatever order the file has.
        found = {uid: entries[uid] for uid in sorted(entries, key=lambda uid: (len(uid), uid))}
    else:
        found = {str(number): raw for number, raw in enumerate(entries)}
    return {uid: raw for uid, raw in found.items() if isinstance(raw, dict)}


def is_lorebook(document: Json) -> bool:
    if entry_list(document) is None:
        return False
    texts = {"content", *ENTRY_NAMES["content"]}
    return not entry_list(document) or any(
        texts & folded(raw).keys() for raw in raw_entries(document).values()
    )


def all_entries(document: Any) -> list[LoreEntry]:
    """Those that are switched off or empty too."""
    return [_decorated(read_entry(uid, raw)) for uid, raw in raw_entries(document).items()]


def read_lorebook(document: Any) -> tuple[LoreEntry, ...]:
    return tuple(entry for entry in all_entries(document) if entry.content and entry.enabled)
