"""What sub-models made from a black box have in common, whichever library describes them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from melding.arrays import Array
from melding.errors import SpecificationError, UnreliableResult
from melding.fitters.calls import PREDICTION
from melding.fitters.failures import require_harmless_failures
from melding.fitters.problem import Fitter, Problem, Values, require_fitter
from melding.fitters.run import fit, require_accurate_solver
from melding.fitters.starts import require_a_possible_point
from melding.quantities import Layout, Shared, Supports, shared_names, with_supports
from melding.sources.base import Draws, Marginal, Source, StateDensity, Variables
from melding.sources.datasets import load_group, named_variables
from melding.sources.draws import given_draws
from melding.sources.logp import Parameters
from melding.sources.selection import select
from melding.support import Support

_TRIAL_SOLVES = (2, 30, 300)
_PRIOR_FAILURES = 0.01
_SOLVED_TOGETHER = 2000


@contextmanager
def naming(submodel: str) -> Iterator[None]:
    """The fitters know nothing of sub-models, so add the name to what they raise."""
    try:
        yield
    except (SpecificationError, UnreliableResult) as error:
        if not str(error).startswith("Sub-model"):
            error.args = (f"Sub-model {submodel!r}: {error}",)
        raise


class SimulatorSource(Source):
    """A state holds the parameters on the real line. Outputs are solved for when wanted."""

    live = costly = True

    def __init__(
        self,
        name: str,
        problem: Problem,
        bounds: Support,
        shared: Shared,
        *,
        fitter: Fitter | None = None,
        posterior: Any = None,
        support: Supports = None,
        executor: Executor | None = None,
    ) -> None:
        self.name, self.fitter, self.shared = name, fitter, shared_names(name, shared)
        self.problem = problem.through(executor)
        self.problem.label = f"Sub-model {name!r}: "
        rng = np.random.default_rng(0)
        first = problem.parameters(problem.draw_prior(rng, 1))
        self.parameters = Parameters({k: Layout(v.shape[1:]) for k, v in first.items()}, bounds)
        with naming(name):
            if fitter is not None:
                require_fitter(fitter)
            if hasattr(fitter, "check"):
                fitter.check(problem)  # type: ignore[union-attr]
            elif posterior is None:
                problem.require_likelihood()
            trial = self._trial(rng)
        self._read_quantities(trial, support)
        self._evaluated = False
        approximate = getattr(fitter, "approximate", False)
        if posterior is not None:
            tree = load_group(name, posterior, "posterior")[0]
            self.given = given_draws(self, tree, *self._chains(tree))
            approximate = approximate or bool(self.given.approximate)
            self.live = fitter is not None or (problem.has_likelihood and not approximate)
        # Whoever chooses an approximate fit cannot afford the solves of an exact sampler.
        self.tiltable = self.prior_tiltable = problem.has_likelihood and not approximate
        self.evaluable = self.tiltable and self.density().positions is not None

    @abstractmethod
    def parameter_prior(self, positions: Array) -> Marginal | None:
        """The prior of some coordinates of the parameters, on the user's scale."""

    def _trial(self, rng: np.random.Generator) -> Variables:
        """The variables at some prior draws, solved now so that mistakes show at once."""
        problem = self.problem.through(None)
        for count in _TRIAL_SOLVES:
            points = problem.draw_prior(rng, count)
            if (solved := ~problem.failing(points, rng)).any():
                break
        require_a_possible_point(problem, solved)
        points = points[solved][:2]
        outputs = {} if problem.random else problem.outputs(points, rng)
        return _as_variables({**outputs, **problem.parameters(points)})

    def _read_quantities(self, trial: Variables, support: Supports) -> None:
        places = self.parameters.places
        try:
            select(self.name, self.shared, {name: trial[name] for name in places})
            self._shares_outputs = False
        except SpecificationError as error:
            if self.problem.random:
                raise SpecificationError(
                    f"{error} A random simulator can share only its parameters and functions of "
                    "them, because a fresh run would not be conditioned on the data."
                ) from error
            self._shares_outputs = True
        quantities = select(self.name, self.shared, trial)[0]
        self._kept_outputs = (set(trial) - set(places) - {PREDICTION}) | (
            {str(q.variable) for q in quantities} & {PREDICTION}
        )
        # Each column's coordinate among the parameters, or -1 if it is derived.
        own = [
            places[q.variable][q.positions] if q.variable in places else np.full(q.layout.size, -1)
            for q in quantities
        ]
        self.coordinates = np.concatenate(own)
        bounded = [
            replace(q, support=self.parameters.support[at]) if at[0] >= 0 else q
            for q, at in zip(quantities, own, strict=True)
        ]
        self.quantities = with_supports(self.name, bounded, support)

    def values(self, states: Array) -> Values:
        return {name: value for name, (_, value) in self.parameters.variables(states).items()}

    def _states(self, values: Values) -> Array:
        flat = [values[name].reshape(len(values[name]), -1) for name in self.parameters.layouts]
        return self.parameters.support.to_real(np.hstack(flat))

    def _solved(self, states: Array) -> Iterator[Variables]:
        """Parameters and outputs, in batches. Repeated states are solved once."""
        for batch in np.array_split(states, 1 + len(states) // _SOLVED_TOGETHER):
            distinct, index = np.unique(batch, axis=0, return_inverse=True)
            values = self.values(distinct)
            with naming(self.name):
                named = {**self.problem.outputs_at(values, None), **values}
            yield _as_variables({name: value[index.ravel()] for name, value in named.items()})

    def columns(self, states: Array) -> Array:
        """The shared quantities in the given states; NaN where the solve failed."""
        if not self._shares_outputs:
            return select(self.name, self.shared, self.parameters.variables(states))[1]
        columns = []
        for variables in self._solved(states):
            prediction = variables[PREDICTION][1]
            solved = ~np.isnan(prediction).reshape(len(prediction), -1).all(axis=1)
            columns.append(np.full((len(solved), len(self.coordinates)), np.nan))
            if solved.any():
                usable = {name: (layout, v[solved]) for name, (layout, v) in variables.items()}
                columns[-1][solved] = select(self.name, self.shared, usable)[1]
        return np.vstack(columns)

    def _chains(self, tree: xr.DataTree) -> tuple[Array, Array]:
        """A fit's shared columns and states, each shaped (chain, draw, ...)."""
        dataset = load_group(self.name, tree, "posterior")[1]
        found = named_variables(dataset)
        for name, layout in self.parameters.layouts.items():
            if name not in found or found[name][0].shape != layout.shape:
                raise SpecificationError(
                    f"Sub-model {self.name!r}: posterior= has no {name!r} of shape "
                    f"{layout.shape}. Give a fit of this model, with all its parameters."
                )
        values = {name: found[name][1] for name in self.parameters.layouts}
        if not np.isfinite(self.problem.log_prior_at(values)).all():
            raise SpecificationError(
                f"Sub-model {self.name!r}: some draws in posterior= are impossible under its "
                "prior. Give a fit of this model, with these priors."
            )
        states = self._states(values)
        shape = (dataset.sizes["chain"], dataset.sizes["draw"], -1)
        return self.columns(states).reshape(shape), states.reshape(shape)

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        with naming(self.name):
            tree = fit(
                self.problem,
                self.fitter,
                effective_draws=int(np.clip(draws * chains // 2, 400, 200_000)),
                executor=self.problem.solver.executor,
                random_seed=rng,
            )
        shared, states = self._chains(tree)
        if not np.isfinite(shared).all():
            raise UnreliableResult(
                f"Sub-model {self.name!r}: {list(self.shared)} is not finite at "
                f"{np.mean(~np.isfinite(shared).all(axis=-1)):.1%} of its draws. Mend the solver, "
                "or the function that gives it.",
                tree,
            )
        approximate = tree["posterior"].attrs.get("approximate", "")
        if tree["posterior"].attrs.get("independent"):
            return Draws.independent(shared[0], states[0], approximate)
        return Draws.from_chains(shared, states, approximate=approximate)

    def identity(self) -> str:
        # The cache's probes lie near zero, where the model may be undefined.
        drawn = self.problem.draw_prior(np.random.default_rng(0), 32)
        states = self._states(self.problem.parameters(drawn))
        return repr((self.fitter, states.tobytes(), self.columns(states).tobytes()))

    def density(self, prior: bool = False) -> StateDensity:
        return _Density(self, prior)

    def log_density(self, states: Array, prior: bool) -> Array:
        with np.errstate(all="ignore"), naming(self.name):
            total = self.problem.log_prior_at(self.values(states))
            total += self.parameters.support.log_jacobian(states)
            possible = np.isfinite(total)
            if possible.any() and not prior:
                self._evaluated = True
                total[possible] += self.problem.log_likelihood_at(self.values(states[possible]))
        return np.where(np.isfinite(total), total, -np.inf)

    def variables(self, states: Array) -> Variables:
        if self._evaluated and len(states) > 100:
            self._verify(states)
        variables = self.parameters.variables(states)
        if self._kept_outputs:
            batches = [{k: v[k] for k in self._kept_outputs} for v in self._solved(states)]
            for name in sorted(self._kept_outputs):
                values = np.concatenate([batch[name][1] for batch in batches])
                variables[name] = batches[0][name][0], values
        return variables

    def _verify(self, states: Array) -> None:
        """A later stage has evaluated the solver: hold it to the checks of a fit of its own."""
        rng, self._evaluated = np.random.default_rng(0), False
        with naming(self.name):
            points = self.problem.points(self.values(states[:: 1 + len(states) // 4000]))
            require_accurate_solver(self.problem, rng, points)
            require_harmless_failures(self.problem, rng, points)

    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        positions = self.coordinates[list(columns)]
        return self.parameter_prior(positions) if positions.min() >= 0 else None

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        drawn = self._states(self.problem.parameters(self.problem.draw_prior(rng, size)))
        positions = self.coordinates[list(columns)]
        if positions.min() >= 0:
            shared = self.parameters.support.from_real(drawn)[:, positions]
        else:
            shared = self.columns(drawn)[:, list(columns)]
        solved = np.isfinite(shared).all(axis=1)
        if solved.mean() < 1 - _PRIOR_FAILURES and not self.problem.failure_means_impossible:
            raise UnreliableResult(
                f"Sub-model {self.name!r}: {list(self.shared)} is not finite at "
                f"{1 - solved.mean():.1%} of prior draws, so its prior cannot be estimated. Mend "
                "the solver, narrow the priors, or pass failure_means_impossible=True."
            )
        return Draws.independent(shared[solved], drawn[solved, : None if states else 0])


class _Density(StateDensity):
    def __init__(self, source: SimulatorSource, prior: bool) -> None:
        self.source, self.prior = source, prior
        support, coordinates = source.parameters.support, source.coordinates
        self.size, self.integer = len(support), support.integer
        self.positions = None
        if coordinates.min() >= 0 and len(set(coordinates)) == len(coordinates):
            self.positions, self.scale = coordinates, support[coordinates]

    def log_density(self, states: Array) -> Array:
        return self.source.log_density(states, self.prior)

    def shared(self, states: Array) -> Array:
        return self.source.columns(states)


def _as_variables(values: Values) -> Variables:
    return {name: (Layout(value.shape[1:]), value) for name, value in values.items()}
