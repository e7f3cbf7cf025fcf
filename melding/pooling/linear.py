"""Rules that pool each link by itself, and so drop prior dependence between links."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from melding.arrays import Array, LogDensity
from melding.errors import SpecificationError
from melding.pooling.rule import Combination, Factor, Key, Power, Priors, Weights, check_weights
from melding.quantities import consecutive

type Pool = Callable[[Mapping[str, Array]], Array]


@dataclass(frozen=True)
class Linear:
    r"""Pool each link as :math:`\sum_m w_m p_m(\phi)`, by default with equal weights."""

    weights: Weights | None = None

    def __post_init__(self) -> None:
        check_weights("Linear", self.weights)

    def factors(self, priors: Priors) -> list[Factor]:
        weights = priors.weights("Linear", 1.0 if self.weights is None else self.weights)
        factors: list[Factor] = []
        for link in priors.by_link():
            shares = {name: _one_weight(name, keys, weights) for name, keys in link.items()}
            link = {name: keys for name, keys in link.items() if shares[name]}
            keys = tuple(chain(*link.values()))
            if len(link) == 1:
                factors += map(Power, keys)
            else:
                mix = partial(_mix, {name: shares[name] / sum(shares.values()) for name in link})
                all_flat = all(map(priors.is_flat, keys))
                factors.append(
                    Combination(keys, _by_name(link, mix), not all_flat, is_density=True)
                )
        return factors


def _one_weight(name: str, keys: Sequence[Key], weights: Mapping[str, float]) -> float:
    if len({weights[key.submodel] for key in keys}) > 1:
        raise SpecificationError(
            f"Linear pooling mixes the whole prior of the plate {name!r}, so its members cannot "
            "have weights of their own. Give the plate one weight, or pool logarithmically."
        )
    return weights[keys[0].submodel]


def _mix(shares: Mapping[str, float], log_priors: Mapping[str, Array]) -> Array:
    return np.logaddexp.reduce([np.log(share) + log_priors[n] for n, share in shares.items()])


def _by_name(link: Mapping[str, Sequence[Key]], function: Pool) -> LogDensity:
    """The function, as one of the log marginals of all the link's keys in order."""
    rows = dict(zip(link, consecutive(map(len, link.values())), strict=True))
    return lambda logs: np.asarray(
        function({n: logs[own].sum(axis=0) for n, own in rows.items()}), float
    )


@dataclass(frozen=True)
class Pointwise:
    """Your own rule for a link.

    ``function`` takes a mapping from sub-model names to their normalised log prior densities at
    some points, and returns the log of the pooled prior there, up to a constant.
    """

    function: Pool

    def factors(self, priors: Priors) -> list[Factor]:
        return [
            Combination(tuple(chain(*link.values())), _by_name(link, self.function))
            for link in priors.by_link()
        ]
