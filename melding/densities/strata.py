"""Masses for integers that take few values, with a smooth density inside each stratum."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from melding.arrays import Array, effective_count, normalised, row_groups
from melding.densities.automatic import Automatic, parameter_count
from melding.densities.estimate import FRINGE, REPLICATES, Estimate, Weighed
from melding.densities.sample import Estimator
from melding.densities.shares import Shares, share_columns
from melding.errors import UnreliableResult

NARROW = 2.5  # an integer with a smaller sd is too coarse to smooth
LEAST_ATOM = 10  # draws, from different parts of a fit

type Fitted = Estimate | Stratified | Shares


def estimate_density(
    draws: Weighed, region: Array, estimator: Estimator, falls_away: bool, rng: np.random.Generator
) -> Fitted:
    coarse = coarse_columns(draws.support.integer, draws.values)
    if coarse.any() and draws.base is None:
        return Stratified(draws, coarse, region, estimator, falls_away, rng)
    _refuse_atoms(draws)
    _refuse_ties(draws.values[:: max(1, len(draws.values) // 5000)])
    # A tilt and a user's own estimator are both defined on the columns as they are.
    if draws.base is None and isinstance(estimator, Automatic) and len(own := share_columns(draws)):
        return Shares(draws, own, region, estimator, falls_away, rng)
    return Estimate(draws, region, estimator, falls_away, rng)


def coarse_columns(integer: Array, values: Array) -> Array:
    coarse = integer.copy()
    coarse[integer] = values[:, integer].std(axis=0) < NARROW
    return coarse


def atom_columns(integer: Array, values: Array, blocks: Array) -> Array:
    """The real columns that some value of the coarse ones fixes, as censoring fixes a time."""
    atoms, coarse = np.zeros(len(integer), bool), coarse_columns(integer, values)
    strata = row_groups(values[:, coarse])
    for stratum in np.flatnonzero(np.bincount(strata) >= LEAST_ATOM) if coarse.any() else ():
        if np.ptp(blocks[rows := strata == stratum]):
            atoms |= np.ptp(values[rows], axis=0) == 0
    return np.flatnonzero(atoms & ~integer)


def _refuse_atoms(draws: Weighed) -> None:
    step = max(1, len(draws.values) // 20_000)
    for column in draws.values[::step, ~draws.support.integer].T:
        values, counts = np.unique(column, return_counts=True)
        # A very vague prior overflows or underflows, far from anywhere that matters.
        underflows = ((column != 0) & (np.abs(column) < 1e-100)).any()
        counts[(np.abs(values) >= 1e100) | (underflows & (np.abs(values) < 1e-300))] = 1
        # Rounding ties many values a little; an atom ties one far more than any other.
        top = np.sort(counts)[::-1]
        if top[0] > max(0.03 * len(column), 20 * top[min(2, len(top) - 1)]) or len(top) == 1:
            raise UnreliableResult(
                f"{top[0] / len(column):.0%} of its draws equal {values[counts.argmax()]:g} "
                "exactly, and no density describes that. If the value is censored, share an "
                "integer indicator of censoring beside it"
            )


def _refuse_ties(values: Array) -> None:
    low, high = np.quantile(values, [0.25, 0.75], axis=0)
    central = values[(np.abs(values - (low + high) / 2) <= 10 * (high - low)).all(axis=1)]
    if values.shape[1] < 2 or len(central) < 10 * values.shape[1] or (low == high).any():
        return
    if np.linalg.eigvalsh(np.corrcoef(central.T))[0] < 1e-9:
        raise UnreliableResult(
            "one of its values follows from the others, as in a simplex, so it has no density. "
            "Share all but one, as in shared={'w': lambda v: v['w'][:-1]}. If a PyMC model "
            'computes them from fewer parameters, as after a split, use method="joint"'
        )


@dataclass(frozen=True, eq=False)
class _Stratum:
    log_mass: float
    mass_errors: Array
    populated: bool
    varying: Array  # the columns with a density; the rest are constant here, as when censored
    estimate: Estimate | None


class Stratified:
    method = "frequencies"

    def __init__(
        self,
        draws: Weighed,
        coarse: Array,
        region: Array,
        estimator: Estimator,
        falls_away: bool,
        rng: np.random.Generator,
    ) -> None:
        self.coarse, self.support = coarse, draws.support
        weights = normalised(draws.log_weight)
        effective = effective_count(weights) * draws.efficiency
        self.log_unseen = float(np.log(0.5 / effective))
        signs = rng.choice([-1.0, 1.0], (REPLICATES + 1, draws.blocks.max() + 1)) / REPLICATES**0.5
        block_mass = np.bincount(draws.blocks, weights)
        wanted = self._groups(region)
        self.strata: dict[tuple[float, ...], _Stratum] = {}
        sparse = []
        for key, rows in self._groups(draws.values).items():
            mass = weights[rows].sum()
            if mass == 0:
                continue
            shares = np.bincount(draws.blocks[rows], weights[rows], len(block_mass)) / mass
            values = draws.values[rows]
            varying = np.flatnonzero(np.ptp(values, axis=0) > 0)
            needed = 10 * parameter_count(len(varying)) if not coarse.all() else FRINGE
            populated, estimate = mass * effective >= needed, None
            if populated and len(varying):
                inside = replace(
                    draws,
                    values=values[:, varying],
                    log_weight=draws.log_weight[rows],
                    blocks=draws.blocks[rows],
                    support=draws.support[varying],
                )
                near = region[wanted[key]] if len(wanted.get(key, ())) > 50 else values
                estimate = Estimate(inside, near[:, varying], estimator, falls_away, rng)
            errors = signs @ (shares - block_mass)
            self.strata[key] = _Stratum(float(np.log(mass)), errors, populated, varying, estimate)
            # Draws that agree exactly show an atom, unless they are one draw repeated.
            if not populated and (len(varying) or np.ptp(draws.blocks[rows]) == 0):
                sparse.append(key)
        self.seen = np.array(list(self.strata))
        self.strata |= {key: self._with_density(key, self.strata[key]) for key in sparse}

    def _with_density(self, key: tuple[float, ...], stratum: _Stratum) -> _Stratum:
        """A stratum with too few draws takes the density of the nearest that has enough.

        With none it would be flat, and dividing by a prior would drive the meld to infinity.
        """
        donors = {
            other: donor
            for other, donor in self.strata.items()
            if donor.populated
            and (not len(stratum.varying) or np.array_equal(donor.varying, stratum.varying))
            and donor.estimate
        }
        if not donors:
            return stratum
        donor = donors[min(donors, key=lambda other: math.dist(other, key))]
        return replace(stratum, varying=donor.varying, estimate=donor.estimate)

    def _unseen(self, key: tuple[float, ...]) -> _Stratum:
        """Half a draw, fading with distance so that the total stays finite."""
        beyond = np.abs(key - np.clip(key, self.seen.min(axis=0), self.seen.max(axis=0))).sum()
        errors, varying = np.zeros(REPLICATES + 1), np.zeros(0, int)
        return self._with_density(
            key, _Stratum(self.log_unseen - 2 * beyond, errors, False, varying, None)
        )

    def _groups(self, values: Array) -> dict[tuple[float, ...], Array]:
        keys, inverse = np.unique(values[:, self.coarse], axis=0, return_inverse=True)
        rows = np.split(np.argsort(inverse, kind="stable"), np.cumsum(np.bincount(inverse))[:-1])
        return dict(zip(map(tuple, keys), rows, strict=True))

    def _parts(self, values: Array) -> list[tuple[_Stratum, Array, Array]]:
        groups = self._groups(values)
        strata = [self.strata.get(key) or self._unseen(key) for key in groups]
        return [
            (stratum, rows, values[np.ix_(rows, stratum.varying)])
            for stratum, rows in zip(strata, groups.values(), strict=True)
        ]

    def serves(self, region: Array) -> bool:
        return all(
            stratum.estimate.serves(part)
            for stratum, rows, part in self._parts(region)
            if stratum.populated and stratum.estimate and len(rows) > 50
        )

    def log_density(self, values: Array) -> Array:
        result = np.zeros(len(values))
        for stratum, rows, part in self._parts(values):
            result[rows] = stratum.log_mass
            if stratum.estimate:
                result[rows] += stratum.estimate.log_density(part)
        return np.where(self.support.contains(values), result, -np.inf)

    def covers(self, values: Array) -> Array:
        result = np.zeros(len(values), bool)
        for stratum, rows, part in self._parts(values):
            if stratum.populated:
                result[rows] = stratum.estimate.covers(part) if stratum.estimate else True
        return result

    def errors(self, values: Array) -> Array:
        result = np.zeros((REPLICATES + 1, len(values)))
        for stratum, rows, part in self._parts(values):
            result[:, rows] = stratum.mass_errors[:, None]
            if stratum.estimate:
                errors = stratum.estimate.errors(part)[: len(result)]
                result[: len(errors), rows] += errors
        return result
