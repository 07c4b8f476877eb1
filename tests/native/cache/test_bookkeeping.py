"""Random traffic. The cells must match the books after every step, and each reply a cold one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chats import GPU_PRICES, NOISE, distance_from_cold, turn
from tests.support.fuzzing import (
    tries,
)

pytestmark = pytest.mark.slow

CONTEXT = 1024


class Traffic:
    def __init__(self, chance):
        self.chance = chance
        self.chats = [[turn((name, n), 60) for n in range(4)] for name in range(8)]

    def prompt(self):
        chance = self.chance
        messages = chance.choice(self.chats[: chance.choice([1, 2, 8])])
        fresh, at = turn(chance.random(), chance.randint(5, 90)), chance.randrange(len(messages))
        match chance.choice(["send", "send", "swipe", "insert", "edit", "move", "repeat"]):
            case "send":
                messages.append(fresh)
            case "insert":
                messages.insert(at, fresh)
            case "edit":
                messages[at] = fresh
            case "move":
                messages.append(messages.pop(at))
            case "repeat":
                messages.append(messages[at])
        while sum(map(len, messages)) > CONTEXT - 100:
            del messages[1]
        return [token for message in messages for token in message]


def check_books(engine, cell_bytes):
    cache, context = engine.cache, engine.context
    leases = list(engine.scheduler.running.values())
    held = [*cache.store.residents, *(lease.entry for lease in leases)]
    cells = {
        entry.sequence: len(entry.tokens) if entry.healed_cells is None else entry.healed_cells
        for entry in held
    }
    staged = {lease.staging: lease.staged for lease in leases if lease.staging is not None}
    assert len({*cells, *staged, *cache.pool.free_sequences}) == (
        len(held) + len(staged) + len(cache.pool.free_sequences)
    )
    for sequence in range(context.sequences):
        runs = staged.get(sequence, [])
        count = cells.get(sequence, 0) + sum(run.stop - run.start for run in runs)
        assert context.length(sequence) == (runs[-1].stop if runs else count)
        if cell_bytes:
            assert context.saved_size(sequence) // cell_bytes == count
    assert sum(cells.values()) <= CONTEXT
    assert all(entry.exact <= len(entry.tokens) for entry in held)
    assert all(entry.sequence is not None or not entry.unsaved for entry in cache.store.entries)
    if cell_bytes:
        assert cache.store.ram_used <= cache.store.ram_budget


@pytest.mark.parametrize(
    ("ram_mib", "disk_mib", "parallel", "prices"),
    [
        *((*budgets, None) for budgets in [(64, 0, 2), (0.6, 2, 3), (0.2, 0, 2), (0, 2, 3)]),
        *((*budgets, GPU_PRICES) for budgets in [(64, 0, 1), (0.6, 2, 3)]),
    ],
)
@pytest.mark.parametrize(
    ("kind", "layers", "mode"),
    [
        # One layer makes a right splice equal to cold; two layers show a wrong "exact".
        ("llama", 1, "splice"),
        ("sliding-window", 1, "splice"),
        ("llama", 2, None),
        ("hybrid", 2, None),
        ("sliding-window", 2, None),
    ],
)
@tries(1)
@given(chance=st.randoms(use_true_random=True))
def test_any_mix_of_requests_aborts_and_evictions(
    rig, tmp_path_factory, kind, layers, mode, ram_mib, disk_mib, parallel, prices, chance
):
    budgets = {"mode": "splice", "ram_mib": ram_mib, "disk_mib": disk_mib}
    engine = rig(
        kind, layers=layers, ctx_size=CONTEXT, parallel=parallel, batch_size=128, cache=budgets,
        folder=tmp_path_factory.mktemp("cache"),
    )  # fmt: skip
    if prices:
        engine.set_prices(**prices)
    traffic, replies = Traffic(chance), []
    # Keys and values, and the cell's position and sequence.
    cell_bytes = 256 * layers + 12 if kind == "llama" else None
    while len(replies) < 100 or engine.scheduler.busy:
        if len(replies) < 100 and chance.random() < (0.08 if engine.scheduler.busy else 0.3):
            asked = mode or chance.choice(["splice", "splice", "exact", "off"])
            replies.append(
                engine.submit(traffic.prompt(), chance.choice([1, 5, 30]), cache_mode=asked)
            )
        if replies and chance.random() < 0.03:
            chance.choice(replies[-3:]).job.cancel()
        if engine.scheduler.busy:
            engine.scheduler.step()
        else:
            engine.idle_step()
        check_books(engine, cell_bytes)

    cold = rig(kind, layers=layers)
    answered = [r for r in replies if r.tokens and (layers == 1 or not r.usage.moved_tokens)]
    assert sum(reply.usage.cached_tokens > 100 for reply in answered) >= 3
    assert max(distance_from_cold(reply, cold) for reply in answered) < NOISE
