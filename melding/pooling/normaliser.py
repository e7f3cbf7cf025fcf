"""The normalising constants of pooled priors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy.special import logsumexp

from melding import convergence
from melding.arrays import Array, effective_count, moments, normalised, resample
from melding.densities import Automatic
from melding.densities.estimate import Weighed, spread_to_real
from melding.densities.normals import NormalMixture
from melding.densities.sample import radius, window_over
from melding.densities.strata import estimate_density
from melding.errors import SpecificationError, UnreliableResult
from melding.graph import Graph
from melding.pooling.rule import Combination, Factor, Key, Power
from melding.sources.base import Draws, Marginal, Source

POINTS = 60_000  # at which the pooled priors are integrated
ESTIMATED_FROM = 200_000  # prior draws
# Each variance factor, and its share of the points. The wide ones are for heavy tails.
WIDTHS = {1.0: 0.5, 2.0: 0.2, 9.0: 0.15, 100.0: 0.1, 1e4: 0.05}


def prior_draws(
    source: Source, columns: list[int], size: int, rng: np.random.Generator
) -> tuple[list[int], Draws | None]:
    """Those of a source's columns whose prior can be drawn from, and draws of them."""
    if given := source.given_prior():
        return list(columns), replace(given, shared=given.shared[:, columns])
    stated = getattr(source, "prior", None)
    if stated is not None and not hasattr(stated, "sample"):
        return [], None
    proper = [column for column in columns if not source.is_flat([column])]
    return proper, source.sample_prior(proper, size, rng) if proper else None


class Normaliser:
    """The integrals of some pooled priors over the meld's support, by importance sampling.

    A run estimates a prior only where the posterior lies, so these have estimates of their own.
    """

    def __init__(
        self, graph: Graph, pools: Sequence[Sequence[Factor]], rng: np.random.Generator
    ) -> None:
        """Refuses at once a pool that is flat, and leaves the long work until it is needed."""
        self.graph, self.pools, self.rng = graph, pools, rng
        self.keys = tuple(dict.fromkeys(key for pool in pools for f in pool for key in f.keys))
        self.columns = np.unique(np.concatenate([key.columns for key in self.keys]))
        self.support = graph.support[self.columns]
        proper = {key: self._proper_columns(key) for key in self.keys}
        for pool in pools:
            held = set[int]().union(*(proper[key] for factor in pool for key in factor.keys))
            if loose := sorted(set(self.columns) - held):
                names = list(dict.fromkeys(key.submodel for f in pool for key in f.keys))
                raise SpecificationError(
                    f"The prior of {graph.label(loose)!r} pooled from {names} is flat, so it "
                    "cannot be normalised and has no evidence. Give a proper prior with prior=, or "
                    "some weight to a sub-model that has one."
                )

    def _proper_columns(self, key: Key) -> set[int]:
        source, local = self.graph.sources[key.submodel], self.graph.local(*key[:2])
        exact = source.exact_prior(local)
        if exact is not None and exact.covers is not None:
            raise SpecificationError(
                f"Sub-model {key.submodel!r}: the prior of {self.graph.label(key.columns)!r} "
                "stored with its fit is known only near the posterior, so a pool of it cannot be "
                "normalised. Pass prior=, or meld the original sub-models all at once."
            )
        if exact is None or exact.normalised:
            return set(key.columns)
        return {c for c, own in zip(key.columns, local, strict=True) if not source.is_flat([own])}

    def pooled(self, log_marginals: Array) -> Array:
        """Each pool's log density, (pool, point), from the log marginals, (key, point)."""
        rows = {key: row for row, key in enumerate(self.keys)}
        with np.errstate(all="ignore"):
            heights = np.array(
                [
                    sum(f.combine(log_marginals[[rows[key] for key in f.keys]]) for f in pool)
                    for pool in self.pools
                ]
            )
        return np.where(heights < np.inf, heights, -np.inf)

    @cached_property
    def log_masses(self) -> tuple[Array, Array]:
        """Each pool's log integral, and the variance of its difference from the first's."""
        exact = {
            key: self.graph.sources[key.submodel].exact_prior(self.graph.local(*key[:2]))
            for key in self.keys
        }
        draws = {key: self._draws(key, 20_000 if exact[key] else ESTIMATED_FROM) for key in exact}
        marginals = {key: exact[key] or self._estimate(key, draws[key][1]) for key in exact}
        owns = {key: self._normal(*pair) for key, pair in draws.items() if pair[1] is not None}
        normals = [self._guess(pool, owns) for pool in self.pools]
        # A linear pool has a mode for each prior, which one normal would miss.
        extras = [self._guess([Power(key)], owns) for key in owns] if self._has_mixtures else []
        for _ in range(3):
            points, _, log_weights = self._weigh(normals + extras, marginals, POINTS // 4)
            normals = [_refitted(*pair, points) for pair in zip(normals, log_weights, strict=True)]
        narrowest = min(normals, key=lambda normal: -normal.log_peaks[0])
        region = self._values(narrowest.sample(4000, self.rng))
        for key in (key for key in exact if not exact[key]):
            marginals[key] = self._sharpened(key, draws[key][1], marginals[key], region)
        _, values, log_weights = self._weigh(normals + extras, marginals, POINTS)
        for pool, own in zip(self.pools, log_weights, strict=True):
            self._require_settled(pool, own)
        log_masses = logsumexp(log_weights, axis=1) - np.log(POINTS)
        return log_masses, self._variances(log_weights, values, marginals)

    @property
    def _has_mixtures(self) -> bool:
        return any(isinstance(factor, Combination) for pool in self.pools for factor in pool)

    def _draws(self, key: Key, size: int) -> tuple[Array, Any]:
        source, local = self.graph.sources[key.submodel], self.graph.local(*key[:2])
        proper, draws = prior_draws(source, local, size, self.rng)
        return self.graph.columns[key.submodel][proper], draws

    def _places(self, columns: Sequence[int] | Array) -> Array:
        return np.searchsorted(self.columns, columns)

    def _estimate(self, key: Key, draws: Draws, region: Array | None = None) -> Marginal:
        support = self.graph.sources[key.submodel].support[self.graph.local(*key[:2])]
        weighed = Weighed(
            draws.shared, draws.log_weight, draws.blocks, draws.ess / len(draws), support
        )
        if region is None:
            region = draws.shared[resample(draws.weights, 20_000, self.rng)]
        estimate = estimate_density(weighed, region, Automatic(), True, self.rng)
        return Marginal(estimate.log_density, covers=estimate.covers, errors=estimate.errors)

    def _sharpened(self, key: Key, draws: Draws, whole: Marginal, region: Array) -> Marginal:
        """A fit to the whole of a vague prior is coarse where a narrow pool lies, so fit there."""
        region, support = region[:, self._places(key.columns)], self.graph.support[key.columns]
        near = self._estimate(key, draws, region)
        window = window_over(spread_to_real(support, region, self.rng))

        def spliced(inner: Any, outer: Any, values: Array) -> Array:
            inside = window.distance(support.smoothed().to_real(values)) < radius(len(support), 0.1)
            first, second = inner(values), outer(values)
            if first.ndim == 2:  # The two fits' errors are apart.
                return np.vstack([first * inside, second * ~inside])
            return np.where(inside, first, second)

        return Marginal(
            partial(spliced, near.log_density, whole.log_density),
            errors=partial(spliced, near.errors, whole.errors),
        )

    def _normal(self, columns: Array, draws: Draws) -> tuple[Array, Array, Array]:
        support = self.graph.support[columns]
        inside = support.contains(draws.shared)
        rows = inside if inside.sum() > 20 * len(columns) else slice(None)
        points = spread_to_real(support, draws.shared[rows], self.rng)
        points = points.clip(*np.quantile(points, [0.005, 0.995], axis=0))
        mean, covariance = moments(points, draws.weights[rows])
        return self._places(columns), mean, np.linalg.inv(covariance)

    def _guess(self, pool: Sequence[Factor], owns: dict[Key, Any]) -> NormalMixture:
        """The pool, were every prior normal on the real line."""
        size = len(self.columns)
        precision, pull = np.zeros((size, size)), np.zeros(size)
        powers = dict.fromkeys(owns, 1e-6)
        for factor in pool:
            share = abs(factor.exponent) if isinstance(factor, Power) else 1 / len(factor.keys)
            powers |= {key: powers[key] + share for key in factor.keys if key in owns}
        for key, (places, mean, own) in owns.items():
            precision[np.ix_(places, places)] += powers[key] * own
            pull[places] += powers[key] * own @ mean
        # What is flat between two bounds is logistic on the real line.
        bounded = np.isfinite(self.support.lower) & np.isfinite(self.support.upper)
        return NormalMixture.from_precision(precision + np.diag(0.3 * bounded), pull)

    def _values(self, points: Array) -> Array:
        with np.errstate(over="ignore"):
            values = self.support.smoothed().from_real(points)
        return np.where(self.support.integer, np.rint(values), values)

    def _log_marginals(self, marginals: dict[Key, Marginal], values: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.array(
                [
                    marginals[key].log_density(values[:, self._places(key.columns)])
                    for key in self.keys
                ]
            )

    def _weigh(
        self, normals: list[NormalMixture], marginals: dict[Key, Marginal], size: int
    ) -> tuple[Array, Array, Array]:
        """Points from one proposal for all the pools, so that much of their noise cancels."""
        if len(normals) > 12:
            by_width = sorted(normals, key=lambda normal: normal.log_peaks[0])
            normals = by_width[:3] + by_width[3 :: len(normals) // 8] + by_width[-2:]
        parts = [normal.widened(width) for normal in normals for width in WIDTHS]
        proposal = NormalMixture.blend(
            parts, list(np.tile(list(WIDTHS.values()), len(normals)) / len(normals))
        )
        chunk = max(16, 2_000_000 // (len(self.columns) * max(len(parts), len(self.columns))))
        points = np.vstack(
            [proposal.sample(min(chunk, size - at), self.rng) for at in range(0, size, chunk)]
        )
        spacing = self.support.smoothed().log_jacobian(points) - np.concatenate(
            [proposal.log_density(points[at : at + chunk]) for at in range(0, size, chunk)]
        )
        values = self._values(points)
        inside = np.isfinite(values).all(axis=1) & self.support.contains(values)
        values[~inside] = values[inside.argmax()]
        heights = self.pooled(self._log_marginals(marginals, values))
        return points, values, np.where(inside, heights + spacing, -np.inf)

    def _require_settled(self, pool: Sequence[Factor], log_weights: Array) -> None:
        effective = effective_count(normalised(log_weights))
        k_hat = convergence.k_hat(log_weights)
        # A bounded ratio can show a large k-hat, so many effective points overrule it.
        if not effective > 300 or (k_hat > convergence.MAX_K_HAT and effective < POINTS / 20):
            names = list(dict.fromkeys(key.submodel for f in pool for key in f.keys))
            raise UnreliableResult(
                f"The prior of {self.graph.label(self.columns)!r} pooled from {names} could not be "
                f"normalised (k-hat {k_hat:.2f}, {effective:.0f} effective points). It may be "
                "improper: use weights that sum to at least 1, or priors with lighter tails."
            )

    def _variances(
        self, log_weights: Array, values: Array, marginals: dict[Key, Marginal]
    ) -> Array:
        weights = np.array([normalised(own) for own in log_weights])
        variances = ((weights - weights[0]) ** 2).sum(axis=1)
        values, weights = values[::6], weights[:, ::6] / weights[:, ::6].sum(axis=1, keepdims=True)
        centre = self._log_marginals(marginals, values)
        for row, key in enumerate(self.keys):
            if errors := marginals[key].errors:
                nudge = 1e-5 * (np.arange(len(centre)) == row)[:, None]
                with np.errstate(all="ignore"):
                    slope = np.nan_to_num(
                        (self.pooled(centre + nudge) - self.pooled(centre)) / 1e-5
                    )
                    own = np.nan_to_num(errors(values[:, self._places(key.columns)])).clip(-10, 10)
                effects = (weights * slope) @ own.T
                variances += ((effects - effects[0]) ** 2).sum(axis=1)
        return variances


def _refitted(normal: NormalMixture, log_weights: Array, points: Array) -> NormalMixture:
    weights = normalised(log_weights)
    if not effective_count(weights) > 20 * points.shape[1]:
        return normal
    # Heavy tails are left to the wide components.
    return NormalMixture.fit_normal(normal.clamp(points, radius(points.shape[1], 1e-5))[0], weights)
