"""The placement of layers, against a made-up model whose sizes are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapster.native.loading.placement import Budget, Chosen, ModelShape, Placer, share_out
from tapster.native.memory import MIB, Buffers, MemoryUse, Placement


class Sizes:
    def __init__(self, dense, experts, kv, trained=131_072, window=0):
        """For each layer: its bytes, its experts' bytes, and its KV bytes for each token."""
        self.dense, self.experts, self.kv = dense, experts, kv
        self.shape = ModelShape(len(dense) + 1, trained, any(experts))
        self.measured, self.window = 0, window

    def measure(self, placement):
        self.measured += 1
        owners = [gpu for gpu, count in enumerate(placement.layers) for _ in range(count)]
        owners = [None] * (self.shape.layers - len(owners)) + owners
        used = {owner: Buffers(compute=300 * MIB) for owner in owners}
        used.setdefault(None, Buffers())
        used[owners[-1]] += Buffers(model=500 * MIB)
        for layer, owner in enumerate(owners[:-1]):
            kv = self.kv[layer] * placement.context + self.window * placement.parallel
            used[owner] += Buffers(self.dense[layer], kv)
            used[None if layer in placement.cpu_experts else owner] += Buffers(self.experts[layer])
        return MemoryUse(
            tuple(used.get(gpu, Buffers()) for gpu in range(len(placement.layers))), used[None]
        )

    def place(self, *gpus, ram=64_000, shared=(), **chosen):
        budget = Budget(tuple(mib * MIB for mib in gpus), ram * MIB, frozenset(shared))
        return Placer(self.shape, Chosen(**chosen), budget, self.measure).place()


def nemo(**options):
    """Mistral Nemo at Q4_K_M: each layer takes 192 MiB with 8,192 tokens."""
    return Sizes([160 * MIB] * 40, [0] * 40, [4096] * 40, **options)


def moe():
    return Sizes([50 * MIB] * 36, [1600 * MIB] * 36, [1024] * 36)


@pytest.mark.parametrize(
    ("gpus", "layers", "context"),
    [
        ((), (), 32_768),
        ((200,), (0,), 8192),
        ((6000,), (30,), 4864),
        ((8000,), (41,), 5120),
        ((8480,), (41,), 8192),
        ((10_000,), (41,), 17_920),
        ((23_000,), (41,), 101_120),
        ((3000, 3000), (15, 13), 5120),
        ((24_000, 8000), (31, 10), 131_072),
    ],
)
def test_layers_come_before_a_longer_context(gpus, layers, context):
    assert nemo().place(*gpus) == Placement(context, layers)


def test_the_context_stays_within_the_training_the_ram_and_the_users_choice():
    assert nemo(trained=20_000).place(23_000).context == 20_000
    assert nemo(trained=2048).place(23_000).context == 2048
    assert nemo().place(ram=10_000).context == 17_920
    assert nemo().place(ram=1000).context == 8192
    assert nemo().place(23_000, context=4096) == Placement(4096, (41,))
    assert nemo().place(8480, context=16_384) == Placement(16_384, (35,))


def test_what_the_user_fixed_is_kept():
    assert nemo().place(3000, gpu_layers=99) == Placement(8192, (41,))
    assert nemo().place(3000, 9000, split=(3, 1)).layers == (15, 5)
    assert moe().place(23_000, cpu_experts=frozenset(range(30))).cpu_experts == frozenset(range(30))


def test_experts_leave_the_gpu_before_any_layer_does():
    one, two, small = moe().place(23_000), moe().place(23_000, 23_000), moe().place(2000)

    assert (one.layers, len(one.cpu_experts), one.context) == ((37,), 36 - 12, 8192)
    assert (sum(two.layers), len(two.cpu_experts)) == (37, 36 - 13 - 13)
    assert (small.layers, len(small.cpu_experts)) == ((23,), 36)


def test_requests_at_once_give_way_before_the_context_and_the_layers():
    def placed(mib, **chosen):
        placement = Sizes([300 * MIB] * 60, [0] * 60, [1024] * 60, window=14 * MIB).place(
            mib, **chosen
        )
        return placement.layers, placement.context, placement.parallel

    assert placed(21_000) == ((61,), 23_040, 1)
    assert placed(21_000, context=8192) == ((61,), 8192, 2)
    assert placed(40_000) == ((61,), 131_072, 4)
    assert placed(15_000) == ((45,), 8192, 1)
    assert placed(21_000, parallel=4)[::2] == ((57,), 4)


def test_memory_that_a_gpu_shares_with_the_ram_counts_once():
    assert nemo().place(11_000, ram=9000).context > 20_000
    assert nemo().place(11_000, ram=9000, shared=[0]) == Placement(11_520, (41,))


def test_experts_give_way_to_layers_that_the_user_fixed():
    assert moe().place(11_000, gpu_layers=99) == Placement(8192, (37,), frozenset(range(31)))


def test_layers_are_shared_out_as_llama_cpp_does_it():
    assert [share_out(33, shares) for shares in ((1,), (3, 1), (0, 1), (0, 0))] == [
        (33,),
        (25, 8),
        (0, 33),
        (17, 16),
    ]


@given(
    layers=st.integers(1, 80).flatmap(
        lambda count: st.lists(
            st.tuples(st.integers(50, 300), st.sampled_from([0, 4096])),
            min_size=count,
            max_size=count,
        )
    ),
    expert=st.sampled_from([0, 200 * MIB, 1500 * MIB]),
    gpus=st.lists(st.sampled_from([0, 700, 5000, 11_000, 23_000]), min_size=1, max_size=3),
)
def test_any_placement_fits_wastes_little_and_takes_few_measurements(layers, expert, gpus):
    count = len(layers)
    sizes = Sizes(
        [mib * MIB for mib, _ in layers],
        [expert if layer or count == 1 else 0 for layer in range(count)],
        [kv for _, kv in layers],
    )

    placement = sizes.place(*gpus)

    assert sizes.measured <= 12 + 14 * len(gpus)
    spare = [
        mib * MIB - used.total
        for mib, used in zip(gpus, sizes.measure(placement).gpus, strict=True)
    ]
    assert min(spare) >= 0 and sum(placement.layers) <= count + 1
    if sum(placement.layers) <= count:
        # No GPU has room for the output layer, or one more of the largest, and its buffers.
        assert max(spare) < (500 + 300) * MIB
        assert len(placement.cpu_experts) == (count if expert else 0)
    elif placement.cpu_experts:
        assert spare[-1] < expert + 332 * MIB or placement.cpu_experts.isdisjoint(
            range(count + 1 - placement.layers[-1], count)
        )
