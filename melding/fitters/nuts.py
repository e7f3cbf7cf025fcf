"""The No-U-Turn sampler, from nutpie, on a simulator that supplies no gradients."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..convergence import MAX_DIVERGENT
from ..errors import UnreliableResult
from .chains import effective_sizes
from .problem import Problem, Sample, require_count
from .starts import find_modes, starts_at

_CHAINS = 4
_ATTEMPTS = 3


@dataclass(frozen=True)
class NUTS:
    """For smooth simulators with many parameters. It samples in coordinates whitened at the mode.

    Each gradient is one batch of finite differences. Their error costs efficiency but leaves the
    draws exact, because trajectories are weighed by the density itself.
    """

    tune: int = 200

    def __post_init__(self) -> None:
        require_count(self, "tune", 50, 100_000)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

        modes = find_modes(problem, rng)
        centre, factor, size = modes[0].point, modes[0].factor, problem.size

        def density_and_gradient(shift: np.ndarray) -> tuple[float, np.ndarray]:
            heights, slopes = problem.slopes((centre + factor @ shift)[None], factor)
            return float(heights[0]), slopes[0]

        def run(start: np.ndarray, draws: int, target_accept: float) -> tuple[np.ndarray, float]:
            model = from_pyfunc(
                size,
                lambda: density_and_gradient,
                lambda *_: lambda shift: {"point": centre + factor @ shift},
                [np.dtype("float64")],
                [(size,)],
                ["point"],
                make_initial_point_fn=lambda _: np.linalg.solve(factor, start - centre),
            )
            trace = nutpie.sample(
                model,
                draws=draws,
                tune=self.tune,
                chains=1,
                seed=int(rng.integers(2**62)),
                target_accept=target_accept,
                progress_bar=False,
                save_warmup=False,
            )
            return trace.posterior["point"].values[0], float(trace.sample_stats["diverging"].mean())

        draws, target_accept = max(200, effective_draws * 3 // 4), 0.8
        runs: list[tuple[np.ndarray, float]] = []
        for attempt in range(_ATTEMPTS):
            starts = starts_at(problem, rng, modes, _CHAINS)
            runs += [run(start, draws, target_accept) for start in starts]
            points = np.stack([chain for chain, _ in runs])
            diverging = float(np.mean([share for _, share in runs]))
            if diverging > 0.01 and attempt + 1 < _ATTEMPTS:
                runs, target_accept = [], 1 - (1 - target_accept) / 4
            elif not 3 * len(runs) < effective_sizes(points).min() < effective_draws:
                break  # enough, or stuck apart
        if diverging > MAX_DIVERGENT:
            raise UnreliableResult(
                f"{diverging:.0%} of NUTS trajectories diverged, even with small steps: the "
                "simulator is not smooth, or fails nearby. Use the default fitter."
            )
        return Sample(points, statistics={"divergent_share": diverging})
