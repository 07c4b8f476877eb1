"""Sizes slices of work by the time that they take on this machine."""

from tapster.native.cache.pools.pool import Pool
from tapster.native.libllama.padding import FAST_BATCH

# How long a running stream may wait for another request's slice of prompt.
_SHARED_SECONDS, _FEWEST_SHARED = 0.25, 16
# On a GPU a request waits for a slice of idle work to end. A CPU breaks the slice off.
_IDLE_SECONDS = 0.1
# Only a step of this size shows how much of a short one is the step's own price.
_TELLING_STEP = 256


def shared_slice(pool: Pool) -> int:
    costs = pool.timed_costs
    return max(_FEWEST_SHARED, costs.step_for(_SHARED_SECONDS) if costs else 0)


def idle_slice(pool: Pool) -> int:
    """In whole batches of the CPU's fast kernel."""
    context, costs = pool.context, pool.timed_costs
    if context.is_on_gpu and context.meters.step.largest < _TELLING_STEP:
        return min(_TELLING_STEP, context.step_size)
    batches = costs.step_for(_IDLE_SECONDS) // FAST_BATCH if costs else 0
    return min(max(1, batches) * FAST_BATCH, context.step_size)
