"""One owner's recent requests, and which of them are the turns of one chat."""

from collections import deque
from dataclasses import dataclass

from tapster.native.request import EngineRequest
from tapster.proxy.ahead.replies import first_words

_MOST_TURNS = 24
# The chat's last turn, and the requests of their own that extensions send after it.
_RECENT = 4


@dataclass(eq=False)
class Turn:
    # The last is the cue.
    messages: tuple[str, ...]
    reply: str
    # It may hold pictures, so only the latest few turns keep theirs.
    request: EngineRequest | None
    was_swiped: bool = False
    is_in_a_swiped_chat: bool = False
    # The turn whose reply this prompt holds, and the index of that message.
    parent: "Turn | None" = None
    reply_index: int = 0

    @property
    def cue(self) -> str:
        return self.messages[-1]

    def find_reply_in(self, messages: tuple[str, ...]) -> int | None:
        own, words = set(self.messages), first_words(self.reply)
        if not words or 2 * len(own.intersection(messages)) < len(own) - 2:
            return None
        found = (n for n, text in enumerate(messages[:-1]) if words in text and text not in own)
        return next(found, None)


class Turns:
    def __init__(self) -> None:
        self._turns: deque[Turn] = deque()

    def record(self, messages: tuple[str, ...], reply: str, request: EngineRequest) -> None:
        turn = Turn(messages, reply, request)
        if earlier := self._earlier_version(messages):
            self._turns.remove(earlier)
            is_swipe = earlier.messages == messages
            earlier.reply = messages[-1].removeprefix(earlier.cue) + reply
            if is_swipe:
                earlier.was_swiped = earlier.is_in_a_swiped_chat = True
                earlier.request = request
            turn = earlier
        else:
            for other in reversed(self._turns):
                if (index := other.find_reply_in(messages)) is not None:
                    turn.parent, turn.reply_index = other, index
                    turn.is_in_a_swiped_chat = other.is_in_a_swiped_chat
                    break
        self._turns.append(turn)
        for old in list(self._turns)[:-_RECENT]:
            old.request = None
        if len(self._turns) > _MOST_TURNS:
            # The turns that follow it still know it, but it must not keep the whole chat alive.
            self._turns.popleft().parent = None

    def _earlier_version(self, messages: tuple[str, ...]) -> Turn | None:
        """The turn that this prompt swipes or continues."""
        for turn in list(self._turns)[: -_RECENT - 1 : -1]:
            if turn.messages[:-1] == messages[:-1] and messages[-1].startswith(turn.cue):
                return turn
        return None

    def current(self) -> list[Turn]:
        """The turns that led to the reply that the user is reading, oldest first."""
        recent = list(self._turns)[: -_RECENT - 1 : -1]
        turn = next(
            (t for t in recent if (t.parent or t.was_swiped) and not self._is_aside(t)), None
        )
        chat = []
        while turn:
            chat.append(turn)
            turn = turn.parent
        return chat[::-1]

    def _is_aside(self, turn: Turn) -> bool:
        """Whether prompts with this ending have come before, and no reply to one was ever kept."""
        alike = [t for t in self._turns if t.messages[-2:] == turn.messages[-2:]]
        parents = {t.parent for t in self._turns}
        return len({t.parent for t in alike}) > 1 and parents.isdisjoint(alike)
