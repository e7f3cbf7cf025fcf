"""A prior marginal as the average of p(shared | common parameters) over those parameters.

It is importance sampling, from a normal fitted to where the common parameters lie given the meld's
shared values. One set of draws serves every point, so the result is a smooth function.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from scipy import stats
from scipy.special import logsumexp, softmax

from melding.arrays import Array, effective_count
from melding.densities.normals import NormalMixture
from melding.errors import UnreliableResult
from melding.pymc.compile import COMPILING, _unloop, function, stabilised
from melding.pymc.prior import PriorPart
from melding.quantities import consecutive
from melding.sources.base import Marginal

REPLICATES = 8  # independent sets of draws, whose spread gives the error
FEWEST, MOST = 128, 4096  # draws of the common parameters
WANTED = 40  # effective draws at a typical point
COVERED = 4  # effective draws, below which the average is a guess
TRIAL_POINTS, TRIAL_DRAWS = 32, 512
CHUNK_VALUES = 200_000


class Integrand:
    """log p(shared, common), with the common parameters on the real line."""

    @classmethod
    def of(cls, part: PriorPart, positions: Array | None, common: Sequence[Any]) -> Any:
        """None unless the shared columns and the common parameters are all there is to it."""
        if positions is None or part.potentials or part.constrained or part.improper:
            return None
        shared = [rv for rv in part.variables if rv not in common]
        common = [rv for rv in part.variables if rv in common]
        whole = all(np.isin(part.snapshot.value_places[rv], positions).all() for rv in shared)
        real = all(rv.dtype[0] == "f" for rv in common)
        return cls(part, positions, shared, common) if common and whole and real else None

    def __init__(
        self, part: PriorPart, positions: Array, shared: list[Any], common: list[Any]
    ) -> None:
        snapshot, self.context = part.snapshot, part.context
        starts = dict(zip(snapshot.free, snapshot._initial_parts, strict=True))
        self.start = np.concatenate([starts[rv].ravel() for rv in common])
        order = np.argsort(positions)
        self.shared = [
            (order[np.searchsorted(positions[order], snapshot.value_places[rv])], shape, rv.dtype)
            for rv, shape in ((rv, snapshot.shapes[rv]) for rv in shared)
        ]
        places = consecutive(starts[rv].size for rv in common)
        self.common = [
            (own, starts[rv].shape, rv.dtype) for rv, own in zip(common, places, strict=True)
        ]
        values = snapshot._natural | {rv: snapshot.value_of[rv] for rv in common}
        terms = snapshot._terms(part.variables, values, {r: snapshot.transforms[r] for r in common})
        total = stabilised(sum(term.sum() for term in snapshot._substitute(terms, {})))
        # Points along one axis and draws along another, so that neither's own work is repeated.
        inputs = {
            values[rv]: pt.tensor(dtype=rv.dtype, shape=(*axes, *values[rv].type.shape))
            for group, axes in ((shared, (None, 1)), (common, (1, None)))
            for rv in group
        }
        with COMPILING:
            total = vectorize_graph(total, inputs)
            total = rewrite_graph(total, ["canonicalize"], custom_rewrite=dfs_rewriter(_unloop))
        self.evaluate = function(list(inputs.values()), total)

    def __call__(self, points: Array, draws: Array) -> Array:
        """Shaped (point, draw)."""
        common = [draws[:, own].reshape(1, -1, *s).astype(kind) for own, s, kind in self.common]
        chunk, parts = max(1, CHUNK_VALUES // (len(draws) * points.shape[1])), []
        with np.errstate(all="ignore"):
            for start in range(0, len(points), chunk):
                rows = points[start : start + chunk]
                own = [rows[:, c].reshape(-1, 1, *s).astype(kind) for c, s, kind in self.shared]
                parts.append(self.evaluate(*own, *common))
        heights = np.concatenate(parts)
        return np.where(heights < np.inf, heights, -np.inf)


class Averaged:
    def __init__(self, integrand: Integrand, region: Array, rng: np.random.Generator) -> None:
        self.integrand = integrand
        proposal = _proposal(integrand, region[rng.integers(len(region), size=TRIAL_POINTS)], rng)
        # Few columns make each draw cheap.
        count = int(np.clip(2 ** int(np.log2(4096 / region.shape[1])), FEWEST, 512))
        while True:
            normal = [
                stats.qmc.MultivariateNormalQMC(
                    proposal.means[0], cov_root=proposal.roots[0].T, rng=rng
                ).random(count // REPLICATES)
                for _ in range(REPLICATES)
            ]
            self.draws = np.concatenate(normal)
            self.log_spacing = -proposal.log_density(self.draws) - np.log(count)
            self._last: tuple[Array, Array, Array] | None = None
            self.achieved = self._typical(region)
            if self.achieved >= WANTED or count >= MOST:
                break
            count *= 2
        self.marginal = Marginal(
            self.log_density,
            method=f"averaged over {count} draws of the common parameters",
            costly=True,
            covers=lambda points: self._sums(points)[1] >= COVERED,
            errors=self.errors,
        )

    def _sums(self, points: Array) -> tuple[Array, Array]:
        """Each replicate's log share of the average, and the effective number of draws."""
        if self._last and np.array_equal(self._last[0], points):
            return self._last[1:]
        sums, counts = [], []
        for rows in np.array_split(points, 1 + len(points) // 1000):
            heights = self.integrand(rows, self.draws) + self.log_spacing
            peak = heights.max(axis=1, keepdims=True).clip(-1e300)
            weights = np.exp(heights - peak)
            with np.errstate(all="ignore"):
                sums.append(peak + np.log(weights.reshape(len(rows), REPLICATES, -1).sum(axis=2)))
                counts.append(np.nan_to_num(weights.sum(axis=1) ** 2 / (weights**2).sum(axis=1)))
        found = np.concatenate(sums), np.concatenate(counts)
        # A run's stored draws are asked about several times over.
        if len(points) > 1000:
            self._last = points.copy(), *found
        return found

    def _typical(self, region: Array) -> float:
        counts = self._sums(region[:: max(1, len(region) // 200)])[1]
        return float(np.median(counts[counts > 0])) if counts.any() else 0.0

    def serves(self, region: Array) -> bool:
        return self._typical(region) >= 0.6 * self.achieved

    def log_density(self, points: Array) -> Array:
        return np.logaddexp.reduce(self._sums(points)[0], axis=1)

    def errors(self, points: Array) -> Array:
        relative = REPLICATES * softmax(self._sums(points)[0], axis=1) - 1
        return relative.T / np.sqrt(REPLICATES * (REPLICATES - 1))


def _proposal(integrand: Integrand, points: Array, rng: np.random.Generator) -> NormalMixture:
    """Refit a normal to tempered importance weights, until they need no tempering."""
    size = len(integrand.start)
    normal = NormalMixture.around(integrand.start[None], np.eye(size))
    count, settled = max(TRIAL_DRAWS, 60 * size), 0
    for _ in range(60):
        wide = normal.widened(1 + 2 / size**0.5)
        draws = wide.sample(count, rng)
        heights = integrand(points, draws) - wide.log_density(draws)
        heights = heights[np.isfinite(heights).any(axis=1)]
        if not len(heights):
            raise UnreliableResult(
                f"{integrand.context} is zero where the other sub-models put it. Check that they "
                "share it on the same scale."
            )
        for power in 0.5 ** np.arange(60):
            weights = np.exp(power * heights - logsumexp(power * heights, axis=1, keepdims=True))
            if np.median(list(map(effective_count, weights))) >= 3 * size + 6:
                break
        before, normal = normal, NormalMixture.fit_normal(draws, weights.mean(axis=0))
        grown = np.diag(normal.covariances[0]) > 1.5 * np.diag(before.covariances[0])
        still = power == 1 and not grown.any() and before.distance(normal.means)[0] < 1
        if (settled := (settled + 1) * still) == 2:
            break
    return normal.widened(1 + 1 / size**0.5)
