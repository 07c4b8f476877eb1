"""What a backend is asked to run."""

from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import Field, InstanceOf

from tapster.native.chat import RemoteChat
from tapster.native.frozen import Frozen
from tapster.native.pictures import Picture

CacheMode = Literal["auto", "splice", "exact", "off"]
SamplerName = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "top_a", "tail_free", "typical", "top_p", "min_p",
    "xtc", "temperature",
]  # fmt: skip
DEFAULT_ORDER: tuple[SamplerName, ...] = get_args(SamplerName)

# Both bounds keep a value inside the C type that receives it.
Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Offset = Annotated[float, Field(ge=-1e6, le=1e6)]
Share = Annotated[float, Field(ge=0, le=1)]
Phrase = Annotated[str, Field(min_length=1, max_length=4096)]
# A chat that is cut in steps loses up to this share of the room for its prompt at once.
STEP_SHARE = 0.25
# Text, or a token id.
Piece = str | Count
# Each adapter by its name or its number, with its scale.
AdapterChoices = Annotated[
    tuple[tuple[Count | Annotated[str, Field(max_length=256)], Offset], ...], Field(max_length=256)
]
NO_ADAPTER = "none"


class Edition(NamedTuple):
    """Checksums of who speaks, and of every card, note and lore entry that may be shown them."""

    speaker: int
    texts: int


class Sampling(Frozen):
    """Every default is the value that switches its sampler off."""

    temperature: Amount = 1
    dynatemp_range: Amount = 0
    dynatemp_exponent: Amount = 1
    top_k: Count = 0
    top_p: Share = 1
    min_p: Share = 0
    typical: Share = 1
    top_n_sigma: Amount = 0
    top_a: Amount = 0
    tail_free: Share = 1
    smoothing_factor: Amount = 0
    smoothing_curve: Annotated[float, Field(ge=1, le=100)] = 1
    min_keep: Count = 0
    xtc_probability: Share = 0
    xtc_threshold: Share = 0.1
    repeat_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1
    presence_penalty: Offset = 0
    frequency_penalty: Offset = 0
    # For both ranges None is the whole context and 0 is off.
    penalty_range: Count | None = None
    penalty_slope: Amount = 1
    penalize_newline: bool = True
    dry_multiplier: Amount = 0
    dry_base: Amount = 1.75
    dry_allowed_length: Count = 2
    dry_range: Count | None = None
    dry_breakers: Annotated[tuple[Phrase, ...], Field(max_length=64)] = ("\n", ":", '"', "*")
    mirostat: Annotated[int, Field(ge=0, le=2)] = 0
    mirostat_tau: Amount = 5
    mirostat_eta: Amount = 0.1
    adaptive_target: Share | None = None
    adaptive_decay: Share = 0.9
    order: Annotated[tuple[SamplerName, ...], Field(max_length=32)] = DEFAULT_ORDER
    seed: Annotated[int, Field(ge=0, lt=2**32 - 1)] | None = None
    # A bias of None bans the token.
    logit_bias: Annotated[tuple[tuple[Piece, Offset | None], ...], Field(max_length=2**18)] = ()
    banned_phrases: Annotated[tuple[Phrase, ...], Field(max_length=16384)] = ()
    ban_eos: bool = False
    min_tokens: Count = 0


class Constraint(Frozen):
    kind: Literal["gbnf", "json", "regex", "choice", "lark"]
    # A schema, and a list of choices, as JSON text.
    source: Annotated[str, Field(max_length=2**20)]
    # The request field to blame if it does not compile.
    field: str
    # Text that the model may write with control tokens, which are otherwise banned.
    markup: tuple[str, ...] = ()
    # The end of the prompt, if it is a reply under this constraint that is being continued.
    begun: str = ""


class Thinking(Frozen):
    """How a reply marks its reasoning, and what holds while that lasts."""

    opens: tuple[str, ...] = ("<think>",)
    closes: tuple[str, ...] = ("</think>",)
    # What else a model writes around its answer.
    markup: tuple[str, ...] = ()
    # Whether the prompt ends inside the reasoning.
    is_open: bool = False
    # Whether the model is likely to reason. A constraint then starts after that.
    is_expected: bool = False
    # Whether stop strings and banned phrases hold only in the answer.
    is_shielded: bool = False
    budget: Count | None = None
    # Is written for the model once the budget is spent.
    closing: str = "</think>"
    # A token that starts a tool call. While the model reasons, it counts as closing the reasoning.
    interruption: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.opens, *self.closes, *self.markup)


class Background(Frozen):
    """For a request that nobody waits for. Any other request ends it, as cancelled.

    A `certain` one runs at once. The others run only as far as the idle budget allows, and a
    `late` one also waits for healing, and is then evaluated with more care.
    """

    need: Literal["certain", "likely", "late"]
    # Without one, only the prompt is read. It also names the reply, for `promote`.
    reply_seed: int | None = None


class GenerationSettings(Frozen):
    """How a reply is written. A caller, a preset and the config may each set these."""

    sampling: Sampling = Sampling()
    max_tokens: Count | None = None
    stop: Annotated[tuple[Phrase, ...], Field(max_length=1024)] = ()
    keep_stop: bool = False
    stop_at_eos: bool = True
    show_special: bool = False
    # How many alternatives to list beside each token; None lists no probabilities at all.
    logprobs: Annotated[int, Field(ge=0, le=1000)] | None = None
    # Those are then the chances that the samplers left, and not the model's own.
    logprobs_after_samplers: bool = False
    add_bos: bool = True
    # Text that goes ahead of the prompt and survives a cut.
    memory: str = ""
    cut_overflow: bool = False
    context_limit: Annotated[int, Field(ge=1, le=2**31 - 1)] | None = None
    cache_mode: CacheMode | None = None
    # With none named, the model's adapters have their configured scales.
    lora: AdapterChoices = ()

    @property
    def is_repeatable(self) -> bool:
        """Whether its sender may expect the same reply every time."""
        return self.sampling.seed is not None or self.sampling.temperature == 0

    def usable(self, context: int) -> int:
        return min(context, self.context_limit or context)

    def prompt_room(self, context: int) -> int:
        """The length to cut a prompt to. The reply gets at most half of the context."""
        limit = self.usable(context)
        reply = min(256, limit // 8) if self.max_tokens is None else self.max_tokens
        return limit - max(1, min(reply, limit // 2))


class EngineRequest(GenerationSettings):
    """One reply to write. Its preset and its template have already been applied."""

    prompt: tuple[Piece, ...] = ()
    # Each stands where the prompt or the chat holds its mark.
    pictures: tuple[InstanceOf[Picture], ...] = ()
    # In place of the prompt, for a backend that `takes_messages`.
    chat: RemoteChat | None = None
    constraint: Constraint | None = None
    thinking: Thinking | None = None
    # Also gives each prompt token's probability.
    score_prompt: bool = False
    # The settings that the caller sent. A remote server that lacks one of them is worth a warning.
    given: frozenset[str] = frozenset()
    # The system messages of a chat whose roles are known. A template may hide them in others.
    system_texts: tuple[str, ...] | None = None
    # From a sender that knows when its user changes those texts.
    edition: Edition | None = None
    # Whether its text may reach the disk, or be shown once it has been answered.
    may_be_stored: bool = True
    # Requests share cached text only when their owners are equal.
    owner: str = ""
    # Requests of one batch wait for each other, so that what they share is evaluated once.
    batch: str = ""
    # The batch has other prompts, which are no versions of this one.
    is_one_of_many: bool = False
    background: Background | None = None


def request_splice_ban(request: GenerationSettings, mode: CacheMode) -> str | None:
    """Why a request asks for the answer that a cold run would give, if it does."""
    if mode in ("exact", "off"):
        return f"cache_mode is {mode}"
    if mode == "auto" and request.sampling.seed is not None:
        return "the request fixes a seed"
    if mode == "auto" and request.sampling.temperature == 0:
        return "the request has temperature 0"
    return None
