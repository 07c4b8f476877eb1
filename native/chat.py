"""A chat's messages and tools, before a template has made a prompt of them."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tapster.native.frozen import Frozen

Role = Literal["system", "user", "assistant"]
# How a prompt ends: where the assistant writes, inside the last message, or just after it.
Ending = Literal["reply", "open", "closed"]


class Tool(Frozen):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any]


class ToolCall(Frozen):
    id: str
    name: str
    # As JSON text.
    arguments: str


class Message(Frozen):
    role: Role | Literal["tool"]
    content: str
    # The speaker's, or for a tool's result the tool's.
    name: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""
    # For a tool's result.
    call_id: str = ""

    @property
    def is_plain(self) -> bool:
        return self.role != "tool" and not self.calls


class ToolUse(Frozen):
    """The tools that a request offers, and what the model may do with them."""

    tools: Annotated[tuple[Tool, ...], Field(max_length=1024)] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    # With "required", the only tool that may be called.
    named_tool: str = ""
    parallel_calls: bool = True

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.named_tool in ("", tool.name)]


class RemoteChat(Frozen):
    """A chat for a remote server that applies its own template."""

    messages: tuple[Message, ...]
    tool_use: ToolUse = ToolUse()
    template_variables: dict[str, Any] = Field(default_factory=dict)
