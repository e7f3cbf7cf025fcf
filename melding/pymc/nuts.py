"""Run nutpie on a log density that is already compiled, so that nothing is compiled twice."""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import nutpie
from numba import types
from nutpie.compile_pymc import CompiledPyMCModel

from melding import progress
from melding.arrays import Array
from melding.pymc.machine import Compiled, nutpie_callback

TARGET_ACCEPT = (0.8, 0.95, 0.99)  # by level of caution
TUNE = (400, 1000, 2000)

_DOUBLES = types.CPointer(types.double)


@numba.cfunc(types.int64(types.uint64, types.uint64, _DOUBLES, _DOUBLES, types.voidptr), cache=True)
def _copy(size: int, _expanded: int, state: Any, stored: Any, _data: Any) -> int:
    for index in range(size):
        stored[index] = state[index]
    return 0


def nuts(
    density: Compiled,
    starts: Array,
    draws: int,
    chains: int,
    rng: np.random.Generator,
    caution: int,
) -> tuple[Array, float]:
    """States shaped (chain, draw, coordinate), and the share of transitions that diverged."""
    size, move = density.size, progress.mover()
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=nutpie_callback,
        compiled_expand_func=_copy,
        initial_point_func=lambda seed: starts[seed % len(starts)].copy(),
        shared_data={},
        shared_var_keys={},
        user_data=density.address,
        n_expanded=size,
        shape_info=(["state"], [slice(size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"state": (size,)},
        _coords={},
    )

    def report(states: Sequence[Any]) -> None:
        move(float(np.mean([state.finished_draws / state.total_draws for state in states])))

    # Blocking, nutpie would swallow Ctrl-C and return a short run as if it were whole.
    sampler = nutpie.sample(
        model,
        draws=draws,
        tune=TUNE[caution] if caution else min(TUNE[0], 50 + draws),
        chains=chains,
        seed=int(rng.integers(2**62)),
        target_accept=TARGET_ACCEPT[caution],
        save_warmup=False,
        progress_bar=False,
        progress_callback=report,
        blocking=False,
    )
    try:
        trace = sampler.wait()
    except RuntimeError:
        sampler.cancel()  # The other chains would run on, into code that has been freed.
        raise
    return trace["posterior"]["state"].values, float(trace["sample_stats"]["diverging"].mean())
