"""A sub-model made from a forward function and SciPy priors."""

from typing import Any

from melding.arrays import Array
from melding.fitters.forward import ForwardProblem
from melding.quantities import Layout, Quantity, Shared
from melding.sources.base import Marginal
from melding.sources.priors import StatedPrior
from melding.sources.simulator import SimulatorSource, naming
from melding.support import Support


class ForwardSource(SimulatorSource):
    def __init__(self, name: str, shared: Shared, model: dict[str, Any], **options: Any) -> None:
        with naming(name):
            problem = ForwardProblem(**model)
        priors = problem.priors.each
        self._prior = StatedPrior.parse(
            name,
            {key: prior.distribution for key, prior in priors.items()},
            [
                Quantity(key, Layout(p.shape), Support.of(p.median.size))
                for key, p in priors.items()
            ],
        )
        super().__init__(name, problem, self._prior.support, shared, **options)

    def parameter_prior(self, positions: Array) -> Marginal | None:
        return self._prior.marginal(list(positions))
