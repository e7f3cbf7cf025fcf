"""Rules that pool the sub-models' priors of the shared quantities into one."""

from melding.pooling.dictatorial import Dictatorial
from melding.pooling.linear import Linear, Pointwise
from melding.pooling.logarithmic import Logarithmic, ProductOfExperts
from melding.pooling.rule import Combination, Key, PoolingRule, Power, Priors
from melding.pooling.uncertain import UncertainWeights

__all__ = [
    "Combination",
    "Dictatorial",
    "Key",
    "Linear",
    "Logarithmic",
    "Pointwise",
    "PoolingRule",
    "Power",
    "Priors",
    "ProductOfExperts",
    "UncertainWeights",
]
