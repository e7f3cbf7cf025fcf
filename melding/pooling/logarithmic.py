"""Products of powers of the priors."""

from dataclasses import dataclass

from melding.errors import SpecificationError
from melding.pooling.rule import Factor, Power, Priors, Weights, check_weights


@dataclass(frozen=True)
class Logarithmic:
    r"""Pool as :math:`\prod_m p_m(\phi_m)^{w_m}`. The weights need not sum to 1.

    By default each is 1/k, where k sub-models share each of that sub-model's quantities.
    """

    weights: Weights | None = None

    def __post_init__(self) -> None:
        check_weights("Logarithmic", self.weights)

    def factors(self, priors: Priors) -> list[Factor]:
        weights = default_weights(priors) if self.weights is None else self.weights
        weights = priors.weights("Logarithmic", weights)
        return [Power(priors.of(name), weights[name]) for name in priors.submodels]


@dataclass(frozen=True)
class ProductOfExperts:
    r"""Pool as :math:`\prod_m p_m(\phi_m)`, which needs no marginal at all."""

    def factors(self, priors: Priors) -> list[Factor]:
        return Logarithmic(1.0).factors(priors)


def default_weights(priors: Priors) -> dict[str, float]:
    weights = {}
    for name in priors.submodels:
        links = [link for link in priors.links if name in link.submodels]
        for variable, columns in priors.graph.variables_of(name).items():
            own = [link for link in links if not set(link.columns).isdisjoint(columns)]
            if len({tuple(map(priors.graph.parent_name, link.submodels)) for link in own}) > 1:
                raise SpecificationError(
                    f"Sub-model {name!r}: {variable!r} gathers its elements from several "
                    "sub-models, and default weights would take a root of its joint prior. Choose "
                    f"a pooling rule: pooling.Dictatorial({name!r}) keeps that prior whole."
                )
        counts = {len(link.submodels) for link in links}
        if len(counts) > 1:
            raise SpecificationError(
                f"Sub-model {name!r} has no default weight, since its quantities are shared by "
                f"{sorted(counts)} sub-models. Give pooling.Logarithmic weights, or another rule."
            )
        weights[name] = 1 / counts.pop()
    for link in priors.links:
        for columns in priors.graph.quantities.values():
            part = set(link.columns).intersection(columns)
            flat = [m for m in link.submodels if part and priors.is_flat(priors.of(m, part))]
            if flat and (proper := [name for name in link.submodels if name not in flat]):
                raise SpecificationError(
                    f"{link.label!r} has a flat prior in {flat[0]!r} and a proper one in "
                    f"{proper[0]!r}, and default weights would weaken the proper one. Choose a "
                    f"pooling rule: pooling.Dictatorial({proper[0]!r}) keeps it whole."
                )
    return weights
