"""Factors of PyMC's own densities, as PyTensor expressions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy.special import logsumexp

from melding.arrays import Array
from melding.joint.roles import free_positions
from melding.plan import Plan
from melding.pooling.rule import Factor, Key, Power
from melding.pymc.source import PyMCSource
from melding.pymc.transplant import Transplant

type Gather = Callable[[Sequence[int] | Array], Any]
"""From some columns to a symbolic vector of their values."""


def is_symbolic(plan: Plan, factor: Factor) -> bool:
    parts = [_prior_part(plan, key) for key in factor.keys]
    if None in parts:
        return False
    # A mixture needs normalised densities, and Potentials leave the constant unknown.
    return isinstance(factor, Power) or (
        _mixture_weights(factor) is not None and not any(part.potentials for part in parts)
    )


def symbolic_factor(plan: Plan, factor: Factor, gather: Gather) -> Any:
    marginals = [_log_marginal(plan, key, gather) for key in factor.keys]
    if isinstance(factor, Power):
        return pt.switch(pt.isinf(marginals[0]), -np.inf, factor.exponent * marginals[0])
    return pt.logsumexp(pt.stack(marginals) + _mixture_weights(factor))


def _prior_part(plan: Plan, key: Key) -> Any:
    """The variables whose own densities make up the marginal, if there are such."""
    source = plan.graph.sources[key.submodel]
    if not isinstance(source, PyMCSource) or source.prior is not None or not plan.exact(key):
        return None
    local = plan.graph.local(key.submodel, key.columns)
    part, positions = source._part(local), free_positions(source)[local]
    held = (np.isin(source.snapshot.value_places[rv], positions).any() for rv in part.variables)
    return part if (positions >= 0).all() and all(held) else None


def _mixture_weights(factor: Factor) -> Array | None:
    """The log weights, if the factor is a weighted sum of its marginals."""
    count = len(factor.keys)
    probes = np.random.default_rng(0).normal(0, 1, (count, 64)) * np.geomspace(0.1, 100, 64)
    with np.errstate(all="ignore"):
        weights = factor.combine(np.log(np.eye(count)))
        mixed = logsumexp(weights[:, None] + probes, axis=0)
        return weights if np.allclose(factor.combine(probes), mixed) else None


def _log_marginal(plan: Plan, key: Key, gather: Gather) -> Any:
    source, part = plan.graph.sources[key.submodel], _prior_part(plan, key)
    assert isinstance(source, PyMCSource)
    snapshot = source.snapshot
    positions = free_positions(source)[plan.graph.local(key.submodel, key.columns)]
    transplant, kept = Transplant(snapshot, None), []
    for rv in part.variables:
        places = snapshot.value_places[rv]
        elements, columns = shared_elements(places, positions, np.array(key.columns))
        value = filled(elements, gather(columns), snapshot.initial_values[places])
        transplant.replace(rv, shaped(value, snapshot.shapes[rv]))
        kept.append(None if len(elements) == len(places) else elements)
    for rv in snapshot.observed:
        transplant.replace(rv, transplant.copy(snapshot.value_of[rv]))
    terms = [
        term if elements is None else term.ravel()[elements]
        for term, elements in zip(transplant.log_terms(part.variables), kept, strict=True)
    ]
    return sum(term.sum() for term in [*terms, *map(transplant.copy, part.potentials)])


def shared_elements(places: Array, positions: Array, columns: Array) -> tuple[Array, Array]:
    """Those of a variable's elements that are shared, in order, and the column of each."""
    found = np.flatnonzero(np.isin(positions, places))
    found = found[np.argsort(positions[found])]
    return np.searchsorted(places, positions[found]), columns[found]


def filled(elements: Array, values: Any, background: Any) -> Any:
    background = pt.as_tensor(background)
    whole = len(elements) == background.type.shape[0]
    return values if whole else background.astype(values.dtype)[elements].set(values)


def shaped(vector: Any, shape: tuple[int, ...]) -> Any:
    return vector.reshape(shape) if shape else vector[0]
