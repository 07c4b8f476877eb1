"""Notices settings in a frontend that work against its user."""

from tapster.native.warn_once import warn_once
from tapster.presets.request import Request
from tapster.proxy.models.loaded import LoadedModel

# By the marker with which each starts a turn, and under SillyTavern's names.
_FORMATS = {
    "<|im_start|>": "ChatML",
    "<|start_header_id|>": "Llama 3 Instruct",
    "<|header_start|>": "Llama 4 Instruct",
    "<start_of_turn>": "Gemma 2",
    "<|turn>": "Gemma 4",
    "[INST]": "Mistral",
    "<|start|>": "OpenAI Harmony",
    "<\uff5cUser\uff5c>": "DeepSeek",
    "<|START_OF_TURN_TOKEN|>": "Command R",
    "<|user|>": "GLM, Phi or Metharme",
    "### Instruction:": "Alpaca",
}


def _about_context(request: Request, context: int) -> str | None:
    if (theirs := request.settings.context_limit or 0) <= context:
        return None
    return (
        f"Your frontend's context size of {theirs:,} is over Tapster's {context:,} tokens, so long "
        "chats lose their oldest messages. Lower it there, or raise Tapster's under Models."
    )


def _about_seed(request: Request, model: LoadedModel) -> str | None:
    mode = model.info.cache_mode and (request.settings.cache_mode or model.info.cache_mode)
    if mode != "auto" or request.settings.sampling.seed is None:
        return None
    return (
        "Your frontend fixes a seed. To give the same reply every time, Tapster then moves no "
        "text, and a chat that has changed in the middle is slow. Set the seed to -1."
    )


def _about_format(request: Request, template: str) -> str | None:
    prompt = "".join(piece for piece in request.prompt if isinstance(piece, str))
    own, used = ([m for m in _FORMATS if m in text] for text in (template, prompt))
    if not (own and used) or {*own} & {*used}:
        return None
    return (
        f"Your frontend writes prompts in the format {_FORMATS[used[0]]}, but this model was "
        f"trained on {_FORMATS[own[0]]}, so its replies may be worse. In SillyTavern, change the "
        "context template and the instruct template under Advanced Formatting."
    )


class Advice:
    def __init__(self) -> None:
        # On the latest request from a frontend, so that it goes once it has been followed.
        self.lines: list[str] = []

    def review(self, request: Request, model: LoadedModel, *, is_stand_in: bool) -> None:
        template = model.builder.template
        found = (
            _about_context(request, model.info.context),
            _about_seed(request, model),
            _about_format(request, template.source if template.is_known else ""),
            is_stand_in
            and f"Your frontend asks for {request.model}, which is not loaded, so "
            f"{model.info.name} answers. Choose the model auto there, or load that one.",
        )
        self.lines = [line for line in found if line]
        for line in self.lines:
            warn_once(line)
