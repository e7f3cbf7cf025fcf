"""The prior of the shared quantities, as ``prior=`` states it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import stats

from melding.arrays import Array
from melding.densities.normals import NormalMixture
from melding.errors import SpecificationError
from melding.quantities import Quantity, columns_of, unknown_name
from melding.sources.base import Draws, Marginal
from melding.support import Support

_MULTIVARIATE_NORMAL = type(stats.multivariate_normal([0.0]))


@dataclass(frozen=True, eq=False)
class StatedPrior:
    """Independent parts, each a frozen SciPy distribution or ``"flat"`` over some columns."""

    parts: tuple[tuple[Array, tuple[int, ...], Any], ...]  # columns, their shape, distribution
    support: Support

    @classmethod
    def parse(cls, submodel: str, prior: Any, quantities: Sequence[Quantity]) -> StatedPrior:
        support = Support.join(quantity.support for quantity in quantities)
        parts: list[tuple[Array, tuple[int, ...], Any]]
        if _is_multivariate(prior):
            parts = [(np.arange(len(support)), (len(support),), prior)]
        else:
            if isinstance(prior, Mapping):
                known = [n for q in quantities for n in (q.name, q.variable) if n]
                chosen = [_part_for(submodel, prior, quantity, known) for quantity in quantities]
            else:
                chosen = [prior] * len(quantities)
            parts = [
                (own, q.layout.shape, part)
                for own, q, part in zip(columns_of(quantities), quantities, chosen, strict=True)
            ]
        names = np.repeat([q.name for q in quantities], [q.layout.size for q in quantities])
        supports = [_support(submodel, str(names[own[0]]), *part) for own, *part in parts]
        return cls(tuple(parts), support & Support.join(supports))

    def marginal(self, columns: Sequence[int]) -> Marginal | None:
        wanted = np.asarray(columns)
        pieces, flat, normalised = [], True, True
        for own, shape, distribution in self.parts:
            places = np.flatnonzero(np.isin(wanted, own))
            elements = wanted[places] - own[0]
            if not len(places):
                continue
            support = self.support[wanted[places]]
            if isinstance(distribution, str):
                volume = np.log(support.upper - support.lower + support.integer).sum()
                normalised &= bool(np.isfinite(volume))
                density = partial(_constant, -volume if np.isfinite(volume) else 0.0)
            elif (found := _marginal_density(distribution, shape, elements, support)) is None:
                return None
            else:
                density, flat = found, False
                normalised &= support.is_identity or not _is_multivariate(distribution)
            pieces.append((places, density))
        return Marginal(partial(_product, pieces, self.support[wanted]), flat, normalised)

    def sample(self, columns: Sequence[int], size: int, rng: np.random.Generator) -> Draws:
        values = np.full((size, len(self.support)), np.nan)
        for own, shape, part in self.parts:
            if not isinstance(part, str):
                count = size if _is_multivariate(part) else (size, *shape)
                values[:, own] = np.reshape(part.rvs(size=count, random_state=rng), (size, -1))
        return Draws.independent(values[:, columns], np.empty((size, 0)))


def is_stated(prior: Any) -> bool:
    """Whether ``prior=`` holds distributions, and not draws or a path to them."""
    if isinstance(prior, Mapping):
        return any(is_stated(part) or isinstance(part, str) for part in prior.values())
    return prior.lower() == "flat" if isinstance(prior, str) else hasattr(prior, "rvs")


def _is_multivariate(distribution: Any) -> bool:
    return hasattr(distribution, "logpdf") and not hasattr(distribution, "support")


def _part_for(submodel: str, prior: Mapping[str, Any], quantity: Quantity, known: list[str]) -> Any:
    if quantity.name in prior:
        return prior[quantity.name]
    if quantity.variable and quantity.variable in prior:
        part, positions = prior[quantity.variable], quantity.positions
        if hasattr(part, "dist") and positions is not None:
            return _elements(part, None, positions, quantity.layout.shape)
        return part
    for name in prior.keys() - known:
        raise unknown_name(
            f"Sub-model {submodel!r}: prior= has none for {quantity.name!r}, and has one for the "
            "unshared",
            name,
            dict.fromkeys(known),
        )
    raise SpecificationError(
        f"Sub-model {submodel!r}: prior= has no entry for {quantity.name!r}. Add the prior that "
        "the fit used, or 'flat'."
    )


def _elements(
    frozen: Any, shape: tuple[int, ...] | None, elements: Array, result: tuple[int, ...]
) -> Any:
    """The same family, with the parameters of some elements only."""
    if shape is None:
        shape = np.broadcast_shapes(*map(np.shape, (*frozen.args, *frozen.kwds.values())))
    if not shape:
        return frozen

    def pick(parameter: Any) -> Array:
        return np.broadcast_to(parameter, shape).ravel()[elements].reshape(result)

    return frozen.dist(*map(pick, frozen.args), **{k: pick(v) for k, v in frozen.kwds.items()})


def _support(submodel: str, name: str, shape: tuple[int, ...], distribution: Any) -> Support:
    size = int(np.prod(shape))
    context = f"Sub-model {submodel!r}: the prior of {name!r}"
    if isinstance(distribution, str) and distribution.lower() == "flat":
        return Support.of(size)
    if not hasattr(distribution, "rvs") or callable(distribution):
        raise SpecificationError(
            f"{context} is {distribution!r}. Give a frozen SciPy distribution, such as "
            "scipy.stats.norm(0, 2), or 'flat'."
        )
    try:
        if _is_multivariate(distribution):
            np.reshape(distribution.rvs(random_state=0), size)
            return Support.of(size)
        lower, upper = (np.broadcast_to(end, shape).ravel() for end in distribution.support())
    except ValueError as error:
        raise SpecificationError(
            f"{context} does not fit its shape, {shape}. Give parameters of that shape."
        ) from error
    if np.isnan(lower).any():
        raise SpecificationError(f"{context} has invalid parameters. Check its scale and shape.")
    return Support.of(size, lower, upper, hasattr(distribution, "logpmf"))


def _marginal_density(
    distribution: Any, shape: tuple[int, ...], elements: Array, support: Support
) -> Any:
    if isinstance(distribution, _MULTIVARIATE_NORMAL):
        covariance = distribution.cov[np.ix_(elements, elements)]
        return NormalMixture.around(distribution.mean[None, elements], covariance).log_density
    if _is_multivariate(distribution):
        return distribution.logpdf if np.array_equal(elements, range(np.prod(shape))) else None
    picked = _elements(distribution, shape, elements, (-1,))
    density = picked.logpmf if hasattr(picked, "logpmf") else picked.logpdf
    # support= may cut it short, as when a bound makes a normal a half-normal.
    log_mass = np.log(picked.cdf(support.upper) - picked.cdf(support.lower - support.integer))
    return lambda points: density(points) - log_mass


def _constant(value: float, points: Array) -> Array:
    return np.full(len(points), value)


def _product(pieces: list[tuple[Array, Any]], support: Support, points: Array) -> Array:
    total = np.where(support.contains(points), 0.0, -np.inf)
    for places, density in pieces:
        total += np.reshape(density(points[:, places]), (len(points), -1)).sum(axis=1)
    return total
