"""Asks the four generating routes the same question, and reads their answers alike."""

from dataclasses import dataclass
from typing import Any

from tests.support.server import ServerProcess, events

APIS = ("kobold", "llamacpp", "text", "chat")
_PATHS = {
    "kobold": "/api/v1/generate",
    "llamacpp": "/completion",
    "text": "/v1/completions",
    "chat": "/v1/chat/completions",
}
_STOP_TYPES = {"limit": "length", "eos": "stop", "word": "stop", "none": "stop"}


@dataclass(frozen=True)
class Answer:
    chunks: list[str]
    finish: str
    last: dict[str, Any]

    @property
    def text(self) -> str:
        return "".join(self.chunks)

    @property
    def timings(self) -> dict[str, Any]:
        return self.last["timings"]


def call(api: str, prompt: str, *, stream: bool = False, **fields: Any) -> tuple[str, dict]:
    """On the chat route the prompt is the start of the assistant's message."""
    messages = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": prompt}]
    body = {"messages": messages} if api == "chat" else {"prompt": prompt}
    path = "/api/extra/generate/stream" if api == "kobold" and stream else _PATHS[api]
    return path, {**body, "stream": stream, "temperature": 0, **fields}


def text_of(api: str, event: dict[str, Any]) -> str:
    if api == "kobold":
        return event["results"][0]["text"] if "results" in event else event["token"]
    if api == "llamacpp":
        return event["content"]
    choice = event["choices"][0]
    if api == "text":
        return choice["text"]
    message = choice.get("delta", choice.get("message"))
    return message.get("reasoning_content", "") + message.get("content", "")


def _finish_of(api: str, event: dict[str, Any]) -> str:
    if api == "llamacpp":
        return _STOP_TYPES[event["stop_type"]]
    return event.get("results", event.get("choices", [event]))[0]["finish_reason"]


def ask(
    server: ServerProcess, api: str, prompt: str, *, stream: bool = False, **fields: Any
) -> Answer:
    path, body = call(api, prompt, stream=stream, **fields)
    if stream:
        with server.client.stream("POST", path, json=body) as response:
            received = list(events(response))
    else:
        received = [server.post(path, **body)]
    chunks = [text_of(api, event) for event in received]
    return Answer(chunks, _finish_of(api, received[-1]), received[-1])
