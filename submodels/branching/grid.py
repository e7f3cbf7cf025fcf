"""A process tabulated on a grid of times, and extrapolation to a step of zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from melding import SpecificationError, UnreliableResult

Curves = dict[str, np.ndarray]

# Limits on the relative change on doubling the step. Extrapolation usually leaves a far smaller
# error. But a kernel that starts at 0 may have no second-order error to remove, and then a third of
# the change remains. There the tight limit applies, for as long as halving the step is cheap.
_LOOSE, _TIGHT, _CHEAP_STEPS = 1e-2, 1.5e-3, 1000


class Grid(NamedTuple):
    """Someone infected at node i infects at rate ``rate[i + j] * kernel[i, j]`` at age j.

    The tables are indexed by (infection time, age), and have one row if lifetimes never change.
    """

    step: float
    rate: np.ndarray  # at a jump, the mean of both sides, which keeps the rule second order
    rate_at_node: np.ndarray
    kernel: np.ndarray
    survival: np.ndarray
    density: np.ndarray
    infectiousness: np.ndarray

    def coarsened(self) -> Grid:
        tables = (self.kernel, self.survival, self.density)
        return Grid(
            2 * self.step,
            self.rate[::2].copy(),
            self.rate_at_node[::2],
            *(table[::2, ::2].copy() for table in tables),  # type: ignore[call-arg]
            self.infectiousness[::2].copy(),
        )


def extrapolate(
    tabulate: Callable[[int, float], Grid],
    solve: Callable[[Grid], Curves],
    horizon: float,
    step: float,
    most_steps: int,
) -> tuple[np.ndarray, Curves]:
    """Richardson extrapolation from a step and its double, halving both until they agree."""
    if not 0 < step <= horizon < np.inf:
        raise SpecificationError(f"Need 0 < step <= horizon, but got {step=} and {horizon=}.")
    steps = int(horizon / step + 1e-9)
    if steps > most_steps:
        raise SpecificationError(
            f"{horizon=} and {step=} make {steps:,} steps, and the limit here is {most_steps:,}. "
            "Lengthen the step or shorten the horizon."
        )
    split = max(1, 16 // steps)
    while steps * split <= most_steps:
        grid = tabulate(steps * split + steps * split % 2, step / split)
        with np.errstate(all="ignore"):
            fine, coarse = solve(grid), solve(grid.coarsened())
            changes = {name: _change(fine[name][::2], coarse[name]) for name in fine}
        if overflowing := [name for name in fine if np.isinf(fine[name]).any()]:
            raise UnreliableResult(f"The {overflowing[0]} overflows. Shorten the horizon.")
        limit = _TIGHT if grid.kernel[0, 0] == 0 and steps * split <= _CHEAP_STEPS else _LOOSE
        # Skip the few nodes next to a jump, where the change is first order but does not spread.
        if all(np.quantile(np.abs(change), 0.95) < limit for change in changes.values()):
            curves = {name: _correct(fine[name], changes[name]) for name in fine}
            kept = slice(0, steps * split + 1, split)
            return step * np.arange(steps + 1), {name: x[kept] for name, x in curves.items()}
        split *= 2
    raise UnreliableResult(
        f"The solution still depends on the step at {grid.step:g}, the finest that the limit of "
        f"{most_steps:,} steps allows. Shorten the horizon, put jumps in R on multiples of twice "
        "the step, or use simulate()."
    )


def _change(fine: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    return (fine - coarse) / np.maximum(np.abs(fine), 1e-10)


def _correct(fine: np.ndarray, change: np.ndarray) -> np.ndarray:
    nodes = np.arange(len(fine))
    return fine * (1 + np.interp(nodes, nodes[::2], change.clip(-0.5, 0.5)) / 3)
