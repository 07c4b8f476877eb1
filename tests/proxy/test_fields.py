import pytest
from hypothesis import strategies as st

from tapster.native.errors import RequestError
from tapster.presets.settings.aliases import ALIASES
from tapster.presets.settings.unsupported import REFUSED
from tapster.proxy.dialects import kobold, llamacpp, openai
from tapster.proxy.dialects.reading import read_chat, read_prompts, read_without_echo
from tests.support.fuzzing import results

KOBOLD, LLAMACPP, OPENAI = DIALECTS = (kobold.DIALECT, llamacpp.DIALECT, openai.DIALECT)


def read(dialect, **body):
    (request,) = read_without_echo({"prompt": "a", **body}, dialect, owner="").requests
    return {**dict(request.settings), **dict(request.settings.sampling)}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("names", "value", "setting", "expected"),
    [
        (
            "max_length n_predict max_tokens max_new_tokens max_completion_tokens",
            "7",
            "max_tokens",
            7,
        ),
        ("n_predict max_tokens", -1, "max_tokens", None),
        ("rep_pen repeat_penalty repetition_penalty", 1.3, "repeat_penalty", 1.3),
        ("rep_pen_range repeat_last_n repetition_penalty_range", 99, "penalty_range", 99),
        ("rep_pen_range repeat_last_n", -1, "penalty_range", None),
        ("typical typical_p", 0.5, "typical", 0.5),
        ("nsigma top_n_sigma", 2, "top_n_sigma", 2),
        ("top_n_sigma", -1, "top_n_sigma", 0),
        ("top_k", -1, "top_k", 0),
        ("mirostat mirostat_mode", 2, "mirostat", 2),
        ("seed sampler_seed", 5, "seed", 5),
        ("seed sampler_seed", -1, "seed", None),
        ("seed", 2**32 - 1, "seed", None),
        ("ignore_eos ban_eos_token use_default_badwordsids", True, "ban_eos", True),
        ("stop stop_sequence stopping_strings", "x", "stop", ("x",)),
        ("stop stop_sequence", ["", "x", None], "stop", ("x",)),
        ("dry_sequence_breakers", '["\\n", ","]', "dry_breakers", ("\n", ",")),
        ("dry_sequence_breakers", '"\\n", ":"', "dry_breakers", ("\n", ":")),
        ("dry_sequence_breakers", "a,b", "dry_breakers", ("a", "b")),
        ("logit_bias", {"5": -2, "hi": 1}, "logit_bias", ((5, -2), ("hi", 1))),
        ("logit_bias", [[5, False], ["7", 1]], "logit_bias", ((5, None), ("7", 1))),
        ("custom_token_bans", "1, 2,", "logit_bias", ((1, None), (2, None))),
        ("adaptive_target", -0.01, "adaptive_target", None),
        ("samplers", "kt", "order", ("top_k", "top_a", "tail_free", "temperature")),
        (
            "samplers",
            ["temperature", "tfs_z", "typ_p", "typical_p"],
            "order",
            ("top_a", "temperature", "tail_free", "typical"),
        ),
        (
            "sampler_order",
            [5, 2, 0, 6],
            "order",
            ("dry", "top_n_sigma", "temperature", "top_p", "min_p", "top_k", "penalties", "xtc"),
        ),
        ("tfs tfs_z", 0.9, "tail_free", 0.9),
        ("banned_strings banned_tokens", ["a b"], "banned_phrases", ("a b",)),
        ("singleline", True, "stop", ("\n",)),
        ("cache_prompt", False, "cache_mode", "off"),
        ("n_probs logprobs", 4, "logprobs", 4),
        ("n_probs", 0, "logprobs", None),
    ],
)
def test_every_route_takes_every_name_and_form(dialect, names, value, setting, expected):
    for name in names.split():
        assert read(dialect, **{name: value})[setting] == expected


def test_the_routes_own_name_wins():
    body = {"max_length": 1, "n_predict": 2, "max_tokens": 3, "rep_pen": 1.1, "repeat_penalty": 1.2}

    read_by = [read(dialect, **body) for dialect in DIALECTS]

    assert [values["max_tokens"] for values in read_by] == [1, 2, 3]
    assert [values["repeat_penalty"] for values in read_by] == [1.1, 1.2, 1.2]


@pytest.mark.parametrize(
    ("name", "setting"), [("rep_pen_range", "penalty_range"), ("dry_penalty_last_n", "dry_range")]
)
def test_a_range_of_zero_is_off_only_on_llama_cpps_route(name, setting):
    assert [read(dialect, **{name: 0})[setting] for dialect in DIALECTS] == [None, 0, None]
    assert [read(dialect)[setting] for dialect in DIALECTS] == [None] * 3


def test_seed_zero_is_random_only_on_kobolds_routes():
    assert [read(dialect, seed=0)["seed"] for dialect in DIALECTS] == [None, 0, 0]


def test_dynamic_temperature_as_two_ends():
    values = read(OPENAI, dynamic_temperature=True, dynatemp_low=0.5, dynatemp_high=1.5)

    assert (values["temperature"], values["dynatemp_range"]) == (1, 0.5)


ODD_VALUES = [
    *(True, False, 0, -1, -7, 1, 3, 0.5, 2**31, 2**70, 10**400, 1e300, float("nan"), float("inf")),
    *(
        "",
        "x",
        "1",
        "²",
        "[",
        "[1]",
        [],
        [[]],
        [None],
        [1, "a"],
        [[1, 2]],
        [[[1], {}]],
        [-1],
        [0.5],
    ),
    *({}, {"a": {}}, {"²": 1}, {"-1": 1}, [{}], [{"role": []}], [{"role": "user", "content": [1]}]),
    [{"role": "user", "content": "hi", "name": 3}],
]


@pytest.mark.slow
def test_any_body_is_read_or_refused_by_the_name_of_a_field():
    names = [name for aliases in (*ALIASES.values(), *REFUSED.values()) for name in aliases]
    names += ["prompt", "messages", "custom_token_bans", "dynamic_temperature", "singleline"]
    fields = st.dictionaries(*map(st.sampled_from, (names, ODD_VALUES)), min_size=1, max_size=2)
    readers = st.sampled_from([read_without_echo, read_chat, read_prompts])

    def is_accepted(case):
        odd, read, dialect = case
        try:
            read(
                {"prompt": "a", "messages": [{"role": "user", "content": "a"}], **odd}, dialect, ""
            )
        except RequestError as error:
            assert error.field in odd
            return False
        return True

    seen = results(st.tuples(fields, readers, st.sampled_from(DIALECTS)), is_accepted, 12_000)
    assert 1 / 30 < seen[True] / seen.total() < 2 / 3
