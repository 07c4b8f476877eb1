"""Sets up chats in a real SillyTavern, and types into them as a person would."""

import random
import re
from dataclasses import dataclass
from functools import cache

from bench.traces import CONTEXT, read_trace
from tests.support.sillytavern import Tavern

# 60 words a minute.
LETTER_SECONDS = 0.2
READING_SECONDS = 5
_MESSAGE_LETTERS = 90
_REPLY_TOKENS = 100
_TOPICS = ("Saltgate", "Quince", "Heron", "Aldous", "Gullwick")
_NOTE = "[Keep the mood gentle. Describe the weather and the river, and never speak for the user.]"
_FILL = """
const message = ([name, mes]) => ({name, mes, is_user: name === 'User', extra: {}});
context.chat.push(...args.lines.map(message));
await context.saveChat();
await context.reloadCurrentChat();
"""


@dataclass(frozen=True)
class Chat:
    # 60 fill the context.
    messages: int = 60
    speakers: int = 1
    has_lore: bool = False
    has_note: bool = False


CHATS = {
    "plain": Chat(messages=10),
    "full": Chat(),
    "lore": Chat(has_lore=True),
    "note": Chat(has_note=True),
    "group": Chat(speakers=3),
}


@cache
def _texts() -> tuple[dict[str, str], list[str]]:
    """The recorded group's cards by name, and the sentences of the long chat's replies."""
    heads = (re.search(r"Write (\w+)'s.*?\n(.*?)<\|", t.prompt, re.S) for t in read_trace("group"))
    replies = " ".join(turn.reply for turn in read_trace("long"))
    sentences = re.findall(r"[A-Z][a-z ,']{20,}[.?]", replies)
    return {head[1]: head[2] for head in heads if head}, list(dict.fromkeys(sentences))


class Typist:
    def __init__(self, tavern: Tavern, url: str, chat: Chat) -> None:
        self._tavern, self._chat, self._chance = tavern, chat, random.Random(repr(chat))
        tavern.connect("text-llamacpp", url, context=CONTEXT, response=_REPLY_TOKENS)
        tavern.use_chatml()
        cards = dict(list(_texts()[0].items())[: chat.speakers])
        for name, card in cards.items():
            tavern.start_chat(name, card, self._text(200))
        if len(cards) > 1:
            tavern.start_group(list(cards), "pooled")
        if chat.has_lore:
            tavern.use_lore([{"key": [t], "content": f"{t}: {self._text(400)}"} for t in _TOPICS])
        if chat.has_note:
            tavern.set_note(_NOTE, 4)
        names = [
            n for _ in range(chat.messages // 2) for n in ("User", self._chance.choice([*cards]))
        ]
        lines = [(name, self._text(_MESSAGE_LETTERS if name == "User" else 450)) for name in names]
        tavern.run(_FILL, lines=lines)

    def _text(self, letters: int) -> str:
        text = ""
        while len(text) < letters:
            text += f" {self._chance.choice(_texts()[1])}"
        return text.strip()

    def take_turn(self) -> None:
        """With lore, each message names an entry at any place but its last word."""
        words = self._text(_MESSAGE_LETTERS)[:_MESSAGE_LETTERS].split()[:-1]
        if self._chat.has_lore:
            words.insert(self._chance.randrange(len(words)), self._chance.choice(_TOPICS))
        # A group's speaker is drawn by lot, and llama-server's time depends on who it is.
        self._tavern.run("Math.random = () => args.lot;", lot=self._chance.random())
        self._tavern.page.wait_for_timeout(1000 * READING_SECONDS)
        self._tavern.type(" ".join(words).rstrip(",.?") + ".", LETTER_SECONDS)
        self._tavern.press_send()
