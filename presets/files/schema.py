"""The keys of the TOML files: characters, sampler presets and prompt formats."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tapster.native.chat import Role
from tapster.native.errors import RequestError
from tapster.native.request import AdapterChoices
from tapster.native.settings import Word, tidy_key
from tapster.presets.settings import forms
from tapster.presets.settings.aliases import NAMES, read_settings
from tapster.presets.settings.forms import Json
from tapster.presets.settings.values import RequestSettings


def nearest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1, 0)
    return f" The nearest is {close[0]}." if close else ""


def _with_known_keys(table: Any, known: Iterable[str]) -> Json:
    tidy: Json = {}
    for key, value in forms.table(table).items():
        name = tidy_key(key)
        if name not in known:
            raise ValueError(f"{key} is not a key here.{nearest(name, known)}")
        if name in tidy:
            raise ValueError(f"{name} is set twice, in different spellings")
        tidy[name] = value
    return tidy


def read_sampling(table: Any) -> Json:
    """Takes every name that a request may use, and gives the names in `RequestSettings`."""
    body = {name: value for name, value in _with_known_keys(table, NAMES).items() if value != ""}
    try:
        values, sent_as = read_settings(body)
        RequestSettings().overlaid(values, sent_as)
    except RequestError as error:
        raise ValueError(str(error)) from error
    return values


class Table(BaseModel):
    """Unlike the config's, its texts keep their spaces and newlines."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known(cls, table: Any) -> Json:
        tidy = _with_known_keys(table, cls.model_fields)
        is_text = {name for name, field in cls.model_fields.items() if field.annotation is str}
        return {name: value for name, value in tidy.items() if value != "" or name in is_text}


Texts = Annotated[tuple[str, ...], BeforeValidator(forms.phrases)]
Trimmed = Annotated[str, AfterValidator(str.strip)]
SamplingTable = Annotated[Json, BeforeValidator(read_sampling)]


class ReplyRules(Table):
    drop_unfinished_sentence: bool = False
    letter_by_letter: bool = False
    show_prefix: bool = True


class AuthorsNote(Table):
    text: str = ""
    depth: Annotated[int, Field(ge=0)] = 4
    role: Annotated[Role, Word] = "system"


class Character(Table):
    name: Trimmed = ""
    # What chats know it by, whatever it is called. Without one, that is the file's name.
    id: Trimmed = ""
    # These keep working as model names after a rename.
    former_names: Texts = ()
    match: Texts = ()
    model: Trimmed = ""
    lora: Annotated[AdapterChoices, BeforeValidator(forms.adapters)] = ()
    card: Trimmed = ""
    lorebooks: Texts = ()
    sampler: Trimmed = ""
    # Several are laid over each other, as an instruct and a context template are.
    format: Texts = ()
    user: Trimmed = ""
    persona: str = ""
    system_prompt: str = "Write {{char}}'s next reply in a fictional chat with {{user}}."
    post_history: str = ""
    impersonation_prompt: str = "Write the next message as {{user}}, not as {{char}}."
    keep_examples: bool = False
    silent_message: str = ""
    reply_attributes: str = ""
    reply_prefix: str = ""
    stop: Texts = ()
    note: AuthorsNote = AuthorsNote()
    rules: ReplyRules = ReplyRules()
    sampling: SamplingTable = Field(default_factory=dict)
    defaults: SamplingTable = Field(default_factory=dict)


DEFAULT_STORY = (
    "{{#if system}}{{system}}\n{{/if}}{{#if wiBefore}}{{wiBefore}}\n{{/if}}"
    "{{#if description}}{{description}}\n{{/if}}"
    "{{#if personality}}{{char}}'s personality: {{personality}}\n{{/if}}"
    "{{#if scenario}}Scenario: {{scenario}}\n{{/if}}{{#if wiAfter}}{{wiAfter}}\n{{/if}}"
    "{{#if persona}}{{persona}}\n{{/if}}"
)


class Format(Table):
    story: str = DEFAULT_STORY
    story_prefix: str = ""
    story_suffix: str = "\n"
    system_prefix: str = ""
    system_suffix: str = "\n"
    user_prefix: str = ""
    user_suffix: str = "\n"
    assistant_prefix: str = ""
    assistant_suffix: str = "\n"
    first_user_prefix: str = ""
    last_user_prefix: str = ""
    first_assistant_prefix: str = ""
    last_assistant_prefix: str = ""
    # The header under which the model writes as the user.
    impersonation_prefix: str = ""
    example_separator: str = ""
    chat_start: str = ""
    # auto: only where a message brings a name of its own, as in a group.
    names: Annotated[Literal["never", "auto", "always"], Word] = "auto"
    collapse_whitespace: bool = False
    stop: Texts = ()
    trim_story: bool = True
    # Whether notes and lore of one depth and role share a turn.
    join_notes: bool = False
    post_history_role: Annotated[Role, Word] = "system"
    # turns: like the chat. named: the user's have their name too. text: as the card has them.
    examples: Annotated[Literal["turns", "named", "text"], Word] = "turns"
    # A user's turn to put ahead of a chat that starts with the character's.
    opening_message: str = ""
    # These two hold where the character's file has none of its own.
    system_prompt: str = ""
    post_history: str = ""
    reasoning_open: Trimmed = ""
    reasoning_close: Trimmed = ""

    @property
    def part(self) -> str:
        """Which of SillyTavern's templates it stands for, going by the keys that it sets."""
        keys = self.model_fields_set - {"stop"}
        if keys - {key for own in _LESSER_PARTS.values() for key in own} or not keys:
            return INSTRUCT
        return next(part for part, own in _LESSER_PARTS.items() if keys & own)


INSTRUCT = "Instruct format"
# These say nothing of turns, so that alone they leave those to the model's template.
_LESSER_PARTS = {
    "Context template": {"story", "trim_story", "example_separator", "chat_start"},
    "System prompt": {"system_prompt", "post_history"},
    "Reasoning template": {"reasoning_open", "reasoning_close"},
}
FORMAT_PARTS = (INSTRUCT, *_LESSER_PARTS)
