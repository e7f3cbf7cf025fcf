"""What a melded fit stores so that it can be the source of another meld, and how that is read.

The pooled prior is kept as its log density at points spread well beyond the posterior. That holds
no code, and a later meld cannot leave the posterior's draws by much.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from melding.arrays import Array
from melding.densities.polynomial import Polynomial
from melding.errors import SpecificationError
from melding.quantities import Quantity
from melding.sources.base import Draws, Marginal
from melding.support import Support

FORMAT_VERSION = 1
CLOSE = 0.05  # root mean square error in the log density


def check_format(tree: xr.DataTree) -> None:
    if (found := int(tree.attrs.get("melding_format", 0))) > FORMAT_VERSION:
        raise SpecificationError(
            f"This fit is in format {found}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade markov-melding."
        )


def stored_prior(submodel: str, tree: xr.DataTree, quantities: Sequence[Quantity]) -> object:
    """The prior that came with a fit: a pooled one, or else its ``prior`` group."""
    check_format(tree)
    names = [quantity.name for quantity in quantities]
    if "pooled_prior" in tree.children:
        return PooledPrior.read(submodel, tree["pooled_prior"].to_dataset(), quantities)
    if "prior" in tree.children:
        return tree
    raise SpecificationError(
        f"Sub-model {submodel!r}: the prior of {names} is not stored with the fit, and melding "
        "must divide it out. Pass prior= with the prior that the fit used: a frozen SciPy "
        "distribution, prior draws, or 'flat'."
    )


def with_inherited_error(tree: xr.DataTree, quantities: Sequence[Quantity], draws: Draws) -> Draws:
    """A melded fit's true error exceeds what its chains show."""
    if "mcse_mean" not in tree.children:
        return draws
    errors = [0.0]
    stored, posterior = tree["mcse_mean"].to_dataset(), tree["posterior"].to_dataset()
    for name in {q.variable for q in quantities if q.variable} or stored.data_vars:
        if name in stored:
            variance = posterior[name].var(("chain", "draw")).values
            with np.errstate(all="ignore"):
                errors += list(np.ravel(stored[name].values ** 2 / variance))
    location = spread = np.nanmax(errors)
    if "error_shares" in tree.children:
        spread = 1 / tree["error_shares"].to_dataset()["ess_of_variance"].values.min()
    location, spread = np.maximum(np.array([location, spread]) - 1 / draws.ess, 1e-9)
    return replace(draws, inherited=location, inherited_spread=spread)


@dataclass(frozen=True, eq=False)
class PooledPrior:
    submodel: str
    support: Support  # of the columns now shared
    places: Array  # where those stand among the stored columns
    scale: Support
    fit: Polynomial  # of the log density and its errors, on the real line
    flat: bool
    normalised: bool

    @classmethod
    def read(cls, submodel: str, stored: xr.Dataset, quantities: Sequence[Quantity]) -> PooledPrior:
        places = []
        for quantity in quantities:
            own = np.flatnonzero(stored["quantity"].values == quantity.variable)
            if not len(own):
                raise SpecificationError(
                    f"Sub-model {submodel!r}: {quantity.name!r} was not shared in the meld that "
                    "made this fit, so its prior is not stored. Pass prior=."
                )
            places += list(own[quantity.positions])
        support = Support(*(stored[end].values for end in ("lower", "upper", "integer")))
        values = np.column_stack([stored["log_density"].values, stored["errors"].values.T])
        # A lognormal's log density is a polynomial on the real line; a half-normal's, as it is.
        scales = [support.smoothed()] + [Support.of(len(support))] * bool(
            np.isfinite([support.lower, support.upper]).any()
        )
        fits = [(*_best_fit(s.to_real(stored["points"].values), values), s) for s in scales]
        fit, error, scale = min(fits, key=lambda found: found[1])
        if error > CLOSE:
            raise SpecificationError(
                f"Sub-model {submodel!r}: the pooled prior stored with this fit is too irregular "
                "to reuse. Pass prior=, or meld the original sub-models all at once."
            )
        flags = bool(stored.attrs["flat"]), bool(stored.attrs["normalised"])
        return cls(submodel, support[places], np.array(places), scale, fit, *flags)

    def marginal(self, columns: Sequence[int]) -> Marginal:
        places, centre = self.places[list(columns)], self.fit.frame.means[0]
        scale, support = self.scale[places], self.support[list(columns)]
        whole = len(places) == len(centre)
        if not whole:
            self._check_independent(places)
        # Where the other columns are independent, any one value of them will do.

        def padded(values: Array) -> Array:
            points = np.tile(centre, (len(values), 1))
            points[:, places] = scale.to_real(values)
            return points

        return Marginal(
            lambda values: np.where(
                support.contains(values), self.fit(padded(values))[:, 0], -np.inf
            ),
            self.flat,
            self.normalised and whole,
            "stored",
            covers=lambda values: self.fit.covers(padded(values)) | self.flat,
            errors=lambda values: self.fit(padded(values))[:, 1:].T,
        )

    def _check_independent(self, places: Array) -> None:
        centre = self.fit.frame.means
        points = self.fit.frame.widened(0.1).sample(200, np.random.default_rng(0))
        kept = np.isin(np.arange(centre.size), places)
        apart = self.fit(np.where(kept, points, centre)) + self.fit(np.where(kept, centre, points))
        if (self.fit(points) - apart)[:, 0].std() > CLOSE:
            raise SpecificationError(
                f"Sub-model {self.submodel!r}: the pooled prior stored with this fit ties these "
                "quantities to others. Share all that the earlier meld shared, or pass prior=."
            )


def _best_fit(points: Array, values: Array) -> tuple[Polynomial, float]:
    """The lowest degree that predicts held-out points well, and its error."""
    held_out = np.arange(len(points)) % 5 == 0
    trials = []
    for degree in (2, 4, 6, 10):
        fit = Polynomial.fit(points[~held_out], values[~held_out], degree)
        inner = held_out & fit.covers(points)
        trials.append((fit, float((fit(points[inner]) - values[inner])[:, 0].std())))
        if trials[-1][1] < CLOSE / 50:
            break
    return min(trials, key=lambda trial: trial[1])
