"""What a caller asked for, in whichever API. It is never changed after it has been read."""

from dataclasses import dataclass, field

from tapster.native.chat import Ending, Message, ToolUse
from tapster.native.pictures import Picture
from tapster.native.request import Constraint, Piece
from tapster.presets.chat_setup import ChatSetup
from tapster.presets.settings.values import RequestSettings


@dataclass(frozen=True)
class Request:
    # It holds one of these two.
    prompt: tuple[Piece, ...] = ()
    messages: tuple[Message, ...] = ()
    # Each stands where the text holds its mark.
    pictures: tuple[Picture, ...] = ()
    model: str = ""
    # The API's defaults, with the values that the caller sent laid over them.
    settings: RequestSettings = field(default_factory=RequestSettings)
    # The names of the settings that the caller sent.
    given: frozenset[str] = frozenset()
    constraint: Constraint | None = None
    tool_use: ToolUse = field(default_factory=ToolUse)
    ending: Ending = "reply"
    # Asks for the prompt back, with its tokens' probabilities if the reply has them.
    echo: bool = False
    # Whether old messages may be dropped to make it fit.
    may_be_cut: bool = True
    setup: ChatSetup | None = None
    # These mean what they do in `EngineRequest`.
    owner: str = ""
    may_be_stored: bool = True
