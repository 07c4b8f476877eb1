"""Recognise how a tokenizer.json prepares text, as llama.cpp knows only a fixed set of ways."""

from typing import Any

from tapster.proxy.models.files.checkpoint import CannotConvert

Step = dict[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = _LEAD + r"\p{L}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _split_then_bytes(*alternatives: str) -> list[Step]:
    pattern = {"Regex": "|".join(alternatives)}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]


_GPT2: Step = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTE_LEVEL: dict[str, list[Step]] = {
    "gpt-2": [_GPT2],
    "smollm": [{"type": "Digits", "individual_digits": True}, _GPT2],
    "llama-bpe": _split_then_bytes(
        _CONTRACTIONS, _WORD, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES
    ),
    "qwen2": _split_then_bytes(_CONTRACTIONS, _WORD, r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES),
    "tekken": _split_then_bytes(_CASED_WORD, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES),
}
# With these, llama.cpp takes a word that is in the vocabulary whole, without merging.
_IGNORE_MERGES = {"llama-bpe", "tekken"}

_PREPEND: Step = {"type": "Prepend", "prepend": "▁"}
_REPLACE: Step = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE: Step = {"type": "Metaspace", "replacement": "▁", "split": False}


def byte_level_name(
    normalizer: Step | None, pre_tokenizer: Step | None, ignore_merges: bool
) -> str:
    # No GGUF can ask for NFC, and typed text is in that form already.
    steps = [step for step in _flatten(normalizer, pre_tokenizer) if step.get("type") != "NFC"]
    for name, expected in _BYTE_LEVEL.items():
        if _matches(steps, expected) and (name in _IGNORE_MERGES or not ignore_merges):
            return name
    raise _unknown()


def sentencepiece_adds_space(normalizer: Step | None, pre_tokenizer: Step | None) -> bool:
    steps = _flatten(normalizer, pre_tokenizer)
    if _matches(steps, [_PREPEND, _REPLACE]):
        return True
    if _matches(steps, [_REPLACE]):
        return False
    if _matches(steps, [_METASPACE]):
        return steps[0].get("prepend_scheme") != "never"
    raise _unknown()


def _flatten(*steps: Step | None) -> list[Step]:
    flat: list[Step] = []
    for step in filter(None, steps):
        if step.get("type") == "Sequence":
            flat += _flatten(*step.get("normalizers", []), *step.get("pretokenizers", []))
        else:
            flat.append(step)
    return flat


def _matches(steps: list[Step], expected: list[Step]) -> bool:
    # Older files leave use_regex out, which means true.
    return len(steps) == len(expected) and all(
        wanted.items() <= ({"use_regex": True} | step).items()
        for step, wanted in zip(steps, expected, strict=True)
    )


def _unknown() -> CannotConvert:
    return CannotConvert("its tokenizer splits text in a way that Tapster does not recognise")
