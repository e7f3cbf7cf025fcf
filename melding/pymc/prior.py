"""The prior of a PyMC model's shared columns, with all of its data left out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from scipy.special import logsumexp

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.pymc.compile import CHUNK_VALUES, batched, flattened, stabilised, workers
from melding.pymc.density import Rebuilt
from melding.pymc.forward import Forward, NotForward
from melding.pymc.ranges import UNTRANSFORMED, chained, family_of
from melding.pymc.snapshot import Snapshot
from melding.sources.base import Draws, Marginal


class PriorPart(Rebuilt):
    """The variables and Potentials that bear on the prior of some expressions."""

    def __init__(
        self,
        context: str,
        snapshot: Snapshot,
        expressions: Sequence[Any],
        elements: Array,
        prior_potentials: Sequence[Any] | None,
    ) -> None:
        """``elements`` picks the columns from the expressions, laid end to end."""
        self.context, self.snapshot = context, snapshot
        self.expressions, self.elements = expressions, elements
        candidates = snapshot.potentials if prior_potentials is None else prior_potentials
        self.constrained = [rv for rv in snapshot.free if _is_constrained(snapshot, rv)]
        needed = _with_ancestors(snapshot, expressions)
        ties = {tie: _with_ancestors(snapshot, [tie]) for tie in [*candidates, *self.constrained]}
        while joined := [own for own in ties.values() if own & needed and not own <= needed]:
            needed = needed.union(*joined)
        self.variables = [rv for rv in snapshot.free if rv in needed]
        self.potentials = [potential for potential in candidates if ties[potential] & needed]
        self.constrained = [rv for rv in self.constrained if rv in needed]
        self.improper = [rv for rv in self.variables if _is_flat(rv)]
        self.undecided = prior_potentials is None and bool(self.potentials)

    def check(self) -> None:
        if self.undecided:
            raise SpecificationError(
                f"{self.context} depends on whether the Potentials "
                f"{[potential.name for potential in self.potentials]} are prior or likelihood. "
                "List those that are prior in prior_potentials=, or give [] if none is."
            )

    def exact(self, positions: Array | None) -> Marginal | None:
        """``positions`` says where the columns stand among the values, if they all do."""
        self.check()
        places = [self.snapshot.value_places[rv] for rv in self.variables]
        if positions is not None and not self.constrained:
            whole = [np.isin(own, positions).all() for own in places]
            separable = not self.potentials and all(
                entire or self._is_separable(rv)
                for rv, entire in zip(self.variables, whole, strict=True)
            )
            if all(whole) or separable:
                return self._closed_form(positions, whole)
        if self.improper and not self.potentials:
            raise SpecificationError(
                f"{self.context} is improper, since {self.improper[0].name!r} has a flat prior. "
                "Give that a proper prior, state the marginal with prior=, or choose a pooling "
                "that does not need it: this sub-model as dictator, or product of experts."
            )
        return None

    def _is_separable(self, rv: Any) -> bool:
        """Whether its elements are independent, and no other variable here depends on them."""
        unused = all(rv not in self.snapshot.parents(other) for other in self.variables)
        return unused and getattr(rv.owner.op, "ndim_supp", None) == 0 and not _is_custom(rv)

    def _closed_form(self, positions: Array, whole: list[Any]) -> Marginal:
        snapshot = self.snapshot
        terms = snapshot.of_values(self.potentials)
        for rv, term, entire in zip(
            self.variables, snapshot.value_terms(self.variables), whole, strict=True
        ):
            kept = np.flatnonzero(np.isin(snapshot.value_places[rv], positions))
            terms.append(term if entire else term.ravel()[kept])
        evaluate = batched(snapshot.values, [stabilised(sum(term.sum() for term in terms))])
        log_mass = 0.0
        if self.potentials and self._forward:
            log_weight = self.draw(200_000, np.random.default_rng(0)).log_weight
            log_mass = float(logsumexp(log_weight) - np.log(200_000))

        def log_density(columns: Array) -> Array:
            values = np.tile(snapshot.initial_values, (len(columns), 1))
            values[:, positions] = columns
            return evaluate(values)[0] - log_mass

        flat = len(self.improper) == len(self.variables) and not self.potentials
        normalised = bool(self._forward) if self.potentials else not self.improper
        return Marginal(log_density, flat, normalised)

    @cached_property
    def _forward(self) -> Forward | None:
        if self.improper or self.constrained:
            return None
        try:
            forward = Forward(self.snapshot, self.variables)
            forward.values(7, np.random.default_rng(0))
        except NotForward:
            return None
        return forward

    @property
    def can_draw(self) -> bool:
        return self._forward is not None

    @cached_property
    def _read(self) -> Any:
        snapshot = self.snapshot
        columns = flattened(snapshot.of_values(self.expressions))[self.elements]
        return batched(
            snapshot.values, [columns, flattened(snapshot.of_values(self.potentials)).sum()]
        )

    @cached_property
    def _unconstrain(self) -> Any:
        return batched(self.snapshot.values, [self.snapshot.state_of_values()])

    def draw(self, size: int, rng: np.random.Generator, states: bool = False) -> Draws:
        """Forward draws, weighted by the Potentials, which forward sampling would ignore."""

        def batch(count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
            assert self._forward is not None
            with np.errstate(all="ignore"):
                values = self._forward.values(count, rng)
            shared, log_weight = self._read(values)
            state = self._unconstrain(values)[0] if states else np.empty((len(values), 0))
            usable = np.isfinite(log_weight) & ~np.isnan(shared).any(axis=1)
            usable &= np.isfinite(state).all(axis=1)
            return shared[usable].clip(-1e100, 1e100), state[usable], log_weight[usable]

        chunk = max(256, CHUNK_VALUES // len(self.snapshot.initial_values))
        counts = np.diff([*range(0, size, chunk), size])
        # The first batch compiles what the rest need. NumPy releases the GIL while it works.
        parts = [batch(counts[0], rng)]
        parts += workers().map(batch, counts[1:], rng.spawn(len(counts) - 1))
        shared, state, log_weight = map(np.concatenate, zip(*parts, strict=True))
        if len(shared) < 20:
            raise SpecificationError(
                f"{self.context} leaves {len(shared)} usable draws in {size}. Write its "
                "constraints into the distributions, or state the marginal with prior=."
            )
        return replace(Draws.independent(shared, state), log_weight=log_weight)

    def log_density(self) -> Any:
        """Over the whole state. Variables that do not bear on it are left standard normal."""
        snapshot = self.snapshot
        others = [own for rv, own in snapshot.state_places.items() if rv not in self.variables]
        rest = np.concatenate([np.zeros(0, int), *others])
        gaps = snapshot.state[rest] - snapshot.initial_state[rest]
        return snapshot.log_density(self.variables, self.potentials) - pt.sum(gaps**2) / 2


def _with_ancestors(snapshot: Snapshot, expressions: Sequence[Any]) -> set[Any]:
    found = {e for e in expressions if e in snapshot.transforms}
    return found.union(*map(snapshot.ancestors, expressions))


def _is_flat(rv: Any) -> bool:
    return getattr(rv.owner.op, "name", None) in ("flat", "half_flat")


def _is_custom(rv: Any) -> bool:
    return type(rv.owner.op).__name__.startswith("CustomDist")


def _is_constrained(snapshot: Snapshot, rv: Any) -> bool:
    """Whether one of PyMC's transforms, such as ``ordered``, cuts into the distribution."""
    default = [type(t) for t in chained(_default_transform(rv.owner.op, rv))]
    for transform in chained(snapshot.ranges.transforms[rv]):
        custom = _is_custom(rv) or family_of(rv) in UNTRANSFORMED
        bounds_it = custom and getattr(transform, "ndim_supp", None) == 0
        if type(transform).__module__.startswith("pymc.") and not bounds_it:
            if type(transform) not in default:
                return True
            default.remove(type(transform))
    return False
