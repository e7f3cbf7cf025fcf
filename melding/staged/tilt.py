"""Refit a sub-model under a tilt that spreads its draws over a region, and divide the tilt out.

The tilt is aim / base, where base is a polynomial fit to the sub-model's own log density. Both are
held constant a little beyond the draws behind that fit, so the tilted density is always proper,
and each round reaches further than the last.
"""

from dataclasses import dataclass, replace

import numpy as np

from melding.arrays import Array, central_differences
from melding.densities import Mixture, Normal, Sample
from melding.densities.estimate import spread_to_real
from melding.densities.normals import NormalMixture
from melding.densities.polynomial import Polynomial
from melding.densities.sample import window_over
from melding.kernels import Term
from melding.sources.base import Draws, Source, StateDensity
from melding.sources.explore import explore
from melding.support import Support

MAX_ROUNDS = 10
REACH = 1.4  # how far each fit is trusted, relative to the extent of its draws
SCOUT_DRAWS = 12_000


@dataclass(frozen=True, eq=False)
class Tilt:
    aim: NormalMixture
    base: Polynomial
    scale: Support

    def __call__(self, values: Array) -> Array:
        points = self.base.frame.clamp(self.scale.to_real(values), self.base.radius)[0]
        return self.aim.log_density(points) - self.base(points)


def tilted_draws(
    source: Source,
    columns: list[int],
    prior: bool,
    start: Draws | None,
    region: Array,
    size: int,
    rng: np.random.Generator,
) -> Draws:
    """Weighted draws of the columns that cover both ``region`` and the sub-model's own bulk.

    Keeping the bulk lets the weights normalise themselves, which linear pooling needs.
    """
    density, support = source.density(prior), source.support[columns]
    draws = start or source.sample_prior(columns, SCOUT_DRAWS, rng, states=True)
    target = spread_to_real(support, region, rng)
    aim = _aim(spread_to_real(support, draws.shared, rng), draws.weights, target)
    probe = window_over(target).sample(2000, rng)
    for round_number in range(MAX_ROUNDS):
        tilt = Tilt(aim, _log_density_fit(draws, support, rng), support.smoothed())
        arrived = tilt.base.covers(probe).mean() > 0.995 or round_number == MAX_ROUNDS - 1
        final = arrived and (round_number > 0 or draws.base is not None)
        term = _tilted_term(density, columns, tilt)
        starts = draws.state[rng.choice(np.flatnonzero(draws.weights > 0), 2000)]
        draws = explore(source.name, density, term, starts, size if final else SCOUT_DRAWS, rng)
        values = draws.shared[:, columns]
        draws = replace(
            draws,
            shared=values,
            r_hat=draws.r_hat[columns],
            log_weight=-tilt(values),
            base=tilt.base,
        )
        if final:
            break
    return draws


def _aim(own: Array, weights: Array, target: Array) -> NormalMixture:
    bulk, window = NormalMixture.fit_normal(own, weights), window_over(target)
    gap = window.means[0] - bulk.means[0]
    bridge = NormalMixture.around(
        bulk.means + gap / 2,
        (bulk.covariances[0] + window.covariances[0]) / 2 + np.outer(gap, gap) / 4,
    )
    return NormalMixture.blend([window, bridge, bulk], [0.6, 0.3, 0.1])


def _log_density_fit(draws: Draws, support: Support, rng: np.random.Generator) -> Polynomial:
    usable = np.flatnonzero(np.isfinite(draws.log_weight))
    kept = usable[:: max(1, len(usable) // SCOUT_DRAWS)]
    points = spread_to_real(support, draws.shared[kept], rng)
    few, tilted = points.shape[1] <= 4, draws.base is not None
    estimator = Mixture(4) if few and tilted else Normal()
    heights = estimator.fit(Sample.of(points), rng).log_density(points) + draws.log_weight[kept]
    return Polynomial.fit(points, heights, 4 if few and tilted else 2, REACH)


def _tilted_term(density: StateDensity, columns: list[int], tilt: Tilt) -> Term:
    def log_density(states: Array) -> Array:
        return density.log_density(states) + tilt(density.shared(states)[:, columns])

    def gradient(states: Array) -> tuple[Array, Array]:
        shared = density.shared(states)
        values = shared[:, columns]
        points = tilt.scale.to_real(values)
        steps = 1e-4 * np.sqrt(np.diag(tilt.base.frame.covariances[0]))
        slope = np.zeros(shared.shape)
        slope[:, columns] = (
            central_differences(lambda real: tilt(tilt.scale.from_real(real)), points, steps)
            / tilt.scale.derivatives(points)[0]
        )
        untilted, pulled = density.pull_back(states, slope)
        return untilted + tilt(values), pulled

    return Term(np.arange(density.size), log_density, gradient if density.differentiable else None)
