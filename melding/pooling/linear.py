"""Rules that pool each link by itself, and so drop prior dependence between links."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from melding.arrays import Array
from melding.pooling.rule import Combination, Factor, Power, Priors, Weights, check_weights


@dataclass(frozen=True)
class Linear:
    r"""Pool each link as :math:`\sum_m w_m p_m(\phi)`, by default with equal weights."""

    weights: Weights | None = None

    def __post_init__(self) -> None:
        check_weights("Linear", self.weights)

    def factors(self, priors: Priors) -> list[Factor]:
        weights = priors.weights("Linear", 1.0 if self.weights is None else self.weights)
        factors: list[Factor] = []
        for link in priors.links:
            keys = tuple(priors.of(name, link.columns) for name in link.submodels if weights[name])
            shares = np.array([weights[key.submodel] for key in keys])
            if len(keys) == 1:
                factors.append(Power(keys[0]))
            else:
                mix = partial(_mix, np.log(shares / shares.sum()))
                all_flat = all(map(priors.is_flat, keys))
                factors.append(Combination(keys, mix, not all_flat, is_density=True))
        return factors


def _mix(log_weights: Array, log_marginals: Array) -> Array:
    return np.logaddexp.reduce(log_weights[:, None] + log_marginals, axis=0)


@dataclass(frozen=True)
class Pointwise:
    """Your own rule for a link.

    ``function`` takes a mapping from sub-model names to their normalised log prior densities at
    some points, and returns the log of the pooled prior there, up to a constant.
    """

    function: Callable[[Mapping[str, Array]], Array]

    def factors(self, priors: Priors) -> list[Factor]:
        return [
            Combination(
                tuple(priors.of(name, link.columns) for name in link.submodels),
                partial(self._apply, tuple(map(priors.graph.parent_name, link.submodels))),
            )
            for link in priors.links
        ]

    def _apply(self, names: tuple[str, ...], log_marginals: Array) -> Array:
        return np.asarray(self.function(dict(zip(names, log_marginals, strict=True))), float)
