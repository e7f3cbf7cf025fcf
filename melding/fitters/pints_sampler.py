"""Any PINTS MCMC sampler as a fitter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import SpecificationError
from .chains import run_until
from .pints_problem import seeded_globally
from .problem import Problem, Sample, require_count
from .starts import find_modes, starts_at


@dataclass(frozen=True)
class Pints:
    """Run ``method``, a PINTS sampler class, from optimised starts in whitened coordinates.

    ``configure`` is called with each sampler before it runs. Samplers that need gradients get
    finite differences. Those that move an ensemble need ``chains`` above the parameter count.
    """

    method: Any = None
    chains: int = 4
    tune: int = 1000
    max_iterations: int = 200_000
    configure: Callable[[Any], None] | None = None

    def __post_init__(self) -> None:
        try:
            import pints
        except ImportError as error:
            raise ImportError("Install PINTS with: pip install 'markov-melding[pints]'") from error
        if self.method is None:
            object.__setattr__(self, "method", pints.HaarioBardenetACMC)
        if not (isinstance(self.method, type) and issubclass(self.method, pints.MCMCSampler)):
            raise SpecificationError(
                "Pints: method must be an MCMC sampler class such as pints.HaarioBardenetACMC, "
                f"not {self.method!r}."
            )
        require_count(self, "chains", 2, 10_000)
        require_count(self, "tune", 10)
        require_count(self, "max_iterations", 100, 10**9)

    def fit(self, problem: Problem, rng: np.random.Generator, effective_draws: int) -> Sample:
        import pints

        modes = find_modes(problem, rng)
        centre, factor, size = modes[0].point, modes[0].factor, problem.size
        starts = np.linalg.solve(factor, (starts_at(problem, rng, modes, self.chains) - centre).T).T
        together = issubclass(self.method, pints.MultiChainMCMC)

        def evaluate(shifts: np.ndarray) -> Any:
            if samplers[0].needs_sensitivities():
                return list(zip(*problem.slopes(centre + shifts @ factor.T, factor), strict=True))
            return problem.log_density(centre + shifts @ factor.T)

        def step() -> np.ndarray:
            # Some samplers ask several times before they give a draw.
            states: dict[int, np.ndarray] = {}
            while waiting := [index for index in range(len(samplers)) if index not in states]:
                asked = np.reshape([samplers[index].ask() for index in waiting], (-1, size))
                answers = evaluate(asked)
                for index, answer in zip(waiting, [answers] if together else answers, strict=True):
                    if (reply := samplers[index].tell(answer)) is not None:
                        states[index] = np.reshape(reply[0], (-1, size))
            return centre + np.vstack([states[index] for index in sorted(states)]) @ factor.T

        with seeded_globally(rng):
            if together:
                samplers = [self.method(self.chains, starts, np.eye(size))]
            else:
                samplers = [self.method(start, np.eye(size)) for start in starts]
            for sampler in samplers:
                # PINTS's default steps are far too small for whitened coordinates.
                if hasattr(sampler, "set_width"):
                    sampler.set_width(np.full(size, 2.0))
                if isinstance(sampler, pints.MALAMCMC):
                    sampler.set_epsilon(np.full(size, 1.3 * size ** (-1 / 6)))
                if self.configure:
                    self.configure(sampler)
            for initial in (True, False):
                for sampler in samplers:
                    if sampler.needs_initial_phase():
                        sampler.set_initial_phase(initial)
                for _ in range(self.tune // 2):
                    step()
            first_steps = max(100, effective_draws // self.chains)
            return Sample(run_until(step, effective_draws, first_steps, self.max_iterations))
