"""A prior on the pooling weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import roots_legendre

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.pooling.logarithmic import Logarithmic
from melding.pooling.normaliser import Normaliser
from melding.pooling.rule import Combination, Factor, Priors, merged
from melding.quantities import unknown_name

NODES = 24


@dataclass(frozen=True)
class UncertainWeights:
    r"""Logarithmic pooling in which one sub-model's weight has a prior, by default uniform.

    The pool is :math:`\int \pi(w) p_w(\phi) dw`, each :math:`p_w` being normalised, so the data
    inform the weight. The sub-models linked to this one divide :math:`1 - w` equally.
    """

    submodel: str
    prior: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.prior is None:
            return
        frozen = hasattr(self.prior, "ppf") and not callable(self.prior)
        if not frozen or not 0 <= self.prior.support()[0] < self.prior.support()[1] <= 1:
            raise SpecificationError(
                f"UncertainWeights: the prior of the weight of {self.submodel!r} must be a frozen "
                "SciPy distribution between 0 and 1, such as scipy.stats.beta(2, 2)."
            )

    def factors(self, priors: Priors) -> list[Factor]:
        levels, chances = roots_legendre(NODES)
        weights = (self.prior or stats.uniform()).ppf((levels + 1) / 2)
        pools = [
            merged(Logarithmic(weights_around(priors, self.submodel, float(w))).factors(priors))
            for w in weights
        ]
        normaliser = Normaliser(priors.graph, pools, np.random.default_rng(0))
        mix = partial(_mix, normaliser, np.log(chances / 2))
        return [Combination(normaliser.keys, mix, needs_normalised=False, is_density=True)]


def _mix(normaliser: Normaliser, log_chances: Array, log_marginals: Array) -> Array:
    log_shares = log_chances - normaliser.log_masses[0]
    return np.logaddexp.reduce(log_shares[:, None] + normaliser.pooled(log_marginals), axis=0)


def weights_around(priors: Priors, name: str, weight: float) -> dict[str, float]:
    """Its neighbours divide the rest of a whole. Sub-models further off keep an equal share."""
    if not isinstance(name, str) or name not in priors.submodels:
        raise unknown_name("There is no weight to vary for", name, priors.submodels)
    weights = {name: weight}
    for other in (other for other in priors.submodels if other != name):
        links = [link.submodels for link in priors.links if other in link.submodels]
        common = [len(names) for names in links if name in names]
        weights[other] = (1 - weight) / (max(common) - 1) if common else 1 / max(map(len, links))
    return weights
