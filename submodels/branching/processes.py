"""The Bellman-Harris and inhomogeneous Poisson forms (Pakkanen et al., arXiv:2107.05579)."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy import integrate

from melding import SpecificationError, UnreliableResult

from . import forward
from .grid import Curves, Grid, extrapolate

Function = Callable[[Any], Any] | float

MOST_MEAN_STEPS = 200_000
MOST_STEPS = 8_000  # for variances and generating functions, or when lifetimes change
MOST_CASES = 30_000_000
_TAIL = 1e-14


def _evaluate(name: str, function: Function, times: np.ndarray) -> np.ndarray:
    try:
        values = function(times) if callable(function) else function
    except (TypeError, ValueError):  # written for one time, with `math` or `if`
        values = np.vectorize(function, otypes=[float])(times)  # type: ignore[arg-type]
    values = np.broadcast_to(values, times.shape).astype(float)
    if not (valid := (values >= 0) & (values < np.inf)).all():
        at = np.argmin(valid)
        raise SpecificationError(
            f"{name} is {values.flat[at]:g} at {times.flat[at]:g}; it must be finite, 0 or more."
        )
    return values


class BranchingProcess(ABC):
    """What the two forms share. Incidence leaves out the index case; the other counts include it.

    ``lifetime`` is a frozen SciPy distribution, or a function from an array of infection times to
    one. ``dispersion`` makes offspring negative binomial; by default they are Poisson.
    """

    lifetime: Any
    dispersion: float
    _at_death: ClassVar[bool]

    def __post_init__(self) -> None:
        if not self.dispersion > 0:
            raise SpecificationError(f"dispersion must be positive, not {self.dispersion!r}.")
        lifetime = self._lifetime(np.zeros(2))
        if not hasattr(lifetime, "pdf") or not np.all(lifetime.cdf(0) <= 1e-12):
            raise SpecificationError(
                "lifetime must be a frozen continuous SciPy distribution of positive times, such "
                "as scipy.stats.gamma(3), or a function of the infection time that returns one."
            )

    @abstractmethod
    def _rate(self, times: np.ndarray) -> np.ndarray: ...

    def _infectiousness(self, ages: np.ndarray) -> np.ndarray:
        return np.ones_like(ages)

    @abstractmethod
    def _offspring(
        self, born: np.ndarray, ended: np.ndarray, horizon: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The parents' positions and the infection times of all offspring up to the horizon."""

    def _lifetime(self, born: np.ndarray) -> Any:
        try:
            return self.lifetime(born) if callable(self.lifetime) else self.lifetime
        except (TypeError, ValueError) as error:
            raise SpecificationError(
                f"lifetime failed on an array of infection times ({error}). Write it with NumPy, "
                "for example with numpy.where in place of `if`."
            ) from error

    def _tabulate(self, steps: int, step: float) -> Grid:
        times = step * np.arange(steps + 1)
        lifetime = self._lifetime(times[:, None])
        oldest = np.fmin(steps, np.max(lifetime.isf(_TAIL)) / step + 2)
        ages = times[: 2 * int(np.ceil(oldest / 2)) + 1]
        survival, density = np.atleast_2d(lifetime.sf(ages), lifetime.pdf(ages))
        if not np.isfinite(density).all():
            raise SpecificationError(
                "The lifetime's density must be finite at every age (for a gamma, a shape of 1 or "
                "more), and its parameters valid at every time. simulate() needs only the latter."
            )
        infectiousness = self._infectiousness(ages)
        kernel = density if self._at_death else infectiousness * survival
        sides = self._rate(np.abs(times + step * np.array([[-1e-7], [1e-7]])))
        return Grid(
            step, sides.mean(axis=0), self._rate(times), kernel, survival, density, infectiousness
        )

    def _solve(
        self, solve: Callable[[Grid], Curves], horizon: float, step: float, most: int = MOST_STEPS
    ) -> xr.Dataset:
        time, curves = extrapolate(self._tabulate, solve, float(horizon), float(step), most)
        return xr.Dataset(
            {name: ("time", x) for name, x in curves.items()}, {"time": time.round(12)}
        )

    def means(self, horizon: float, step: float = 0.1) -> xr.Dataset:
        """Mean prevalence, incidence and cumulative incidence at 0, step, ... up to the horizon."""
        most = MOST_STEPS if callable(self.lifetime) else MOST_MEAN_STEPS
        return self._solve(forward.means, horizon, step, most)

    def moments(self, horizon: float, step: float = 0.1) -> xr.Dataset:
        """The means, the variances of both counts, and the chance of extinction by each time."""
        from . import backward  # Numba is slow to import, and the means do without it

        def solve(grid: Grid) -> Curves:
            form = (grid, self._at_death, 1 / self.dispersion)
            return forward.means(grid) | {
                "prevalence_variance": backward.variance(*form, False),
                "cumulative_incidence_variance": backward.variance(*form, True),
                "extinction": backward.complement(*form, False, 0.0),
            }

        moments = self._solve(solve, horizon, step).clip(min=0)
        return moments.assign(extinction=(1 - moments["extinction"]).clip(min=0))

    def generating_function(
        self,
        z: float,
        horizon: float,
        step: float = 0.1,
        of: Literal["prevalence", "cumulative_incidence"] = "prevalence",
    ) -> xr.DataArray:
        """E[z ** count] at each time, for z from 0 to 1."""
        from . import backward

        if not 0 <= z <= 1 or of not in ("prevalence", "cumulative_incidence"):
            raise SpecificationError(
                f"Need z from 0 to 1, of 'prevalence' or 'cumulative_incidence'; got {z=}, {of=}."
            )
        form = (self._at_death, 1 / self.dispersion, of != "prevalence", float(z))
        solved = self._solve(lambda grid: {of: backward.complement(grid, *form)}, horizon, step)
        return (1 - solved[of]).clip(0, 1)

    def case_reproduction(self, times: ArrayLike) -> np.ndarray:
        """The mean number of offspring of someone infected at each of ``times``."""
        born = np.asarray(times, dtype=float)
        lifetime = self._lifetime(born)
        median, oldest = lifetime.median(), lifetime.isf(_TAIL)

        def offspring(share: float) -> np.ndarray:
            # Each change of variable finds the integrand's mass, whatever the lifetime's scale.
            if self._at_death:
                return self._rate(np.asarray(born + lifetime.ppf(share)))
            stretch = np.log1p(oldest / median)
            age = np.asarray(median * np.expm1(stretch * share))
            rate = self._rate(np.asarray(born + age)) * self._infectiousness(age)
            return rate * lifetime.sf(age) * stretch * (age + median)

        return integrate.quad_vec(offspring, 0, 1, epsrel=1e-7, norm="max")[0]

    def simulate(self, times: ArrayLike, runs: int = 1, random_seed: Any = None) -> xr.Dataset:
        """Exact prevalence and cumulative incidence at ``times``, in independent outbreaks."""
        times = np.atleast_1d(np.asarray(times, dtype=float))
        if not (times.size and 0 <= times[0] <= times[-1] < np.inf and (np.diff(times) > 0).all()):
            raise SpecificationError("times must be finite, increasing and not negative.")
        if not 1 <= runs * len(times) <= MOST_CASES:
            raise SpecificationError(f"runs x times must be from 1 to {MOST_CASES:,}; {runs=}.")
        rng = np.random.default_rng(random_seed)
        began, finished = np.zeros((2, runs, len(times) + 1), dtype=int)
        run, born, cases = np.arange(runs), np.zeros(runs), 0
        while len(born):  # one generation at a time
            _require_few(cases := cases + len(born))
            ended = born + self._lifetime(born).rvs(size=len(born), random_state=rng)
            np.add.at(began, (run, np.searchsorted(times, born)), 1)
            np.add.at(finished, (run, np.searchsorted(times, ended)), 1)
            parent, born = self._offspring(born, ended, times[-1], rng)
            run = run[parent]
        counts = {"prevalence": began - finished, "cumulative_incidence": began}
        return xr.Dataset(
            {name: (("run", "time"), x.cumsum(axis=1)[:, :-1]) for name, x in counts.items()},
            {"time": times},
        )

    def _parents(self, mean: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.dispersion < np.inf:
            mean = mean * rng.gamma(self.dispersion, 1 / self.dispersion, len(mean))
        _require_few(mean.sum())
        return np.repeat(np.arange(len(mean)), rng.poisson(mean))


def _require_few(cases: float) -> None:
    if cases > MOST_CASES:
        raise SpecificationError(
            f"The simulation passes the limit of {MOST_CASES:,} cases. Use fewer runs at a time, "
            "or earlier times."
        )


@dataclass(frozen=True)
class BellmanHarris(BranchingProcess):
    """All offspring appear when the infection ends, at time s, with mean ``reproduction(s)``."""

    reproduction: Function
    lifetime: Any
    dispersion: float = np.inf
    _at_death: ClassVar[bool] = True

    def _rate(self, times: np.ndarray) -> np.ndarray:
        return _evaluate("reproduction", self.reproduction, times)

    def _offspring(
        self, born: np.ndarray, ended: np.ndarray, horizon: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        in_time = np.flatnonzero(ended <= horizon)
        parent = in_time[self._parents(self._rate(ended[in_time]), rng)]
        return parent, ended[parent]


@dataclass(frozen=True)
class InhomogeneousPoisson(BranchingProcess):
    """While infected, a case infects at ``rate(time) * infectiousness(age)``.

    A finite ``dispersion`` scales each case's rate by its own gamma factor of mean 1.
    """

    rate: Function
    lifetime: Any
    infectiousness: Function = 1.0
    dispersion: float = np.inf
    _at_death: ClassVar[bool] = False

    def _rate(self, times: np.ndarray) -> np.ndarray:
        return _evaluate("rate", self.rate, times)

    def _infectiousness(self, ages: np.ndarray) -> np.ndarray:
        return _evaluate("infectiousness", self.infectiousness, ages)

    def _offspring(
        self, born: np.ndarray, ended: np.ndarray, horizon: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        # Thinning: propose at a rate above the true one, and keep each with the ratio of the two.
        probes = np.linspace(0, horizon, 10_001)
        bound = 1.1 * self._rate(probes).max() * self._infectiousness(probes).max()
        span = np.minimum(ended, horizon) - born
        parent = self._parents(bound * span, rng)
        age = span[parent] * rng.random(len(parent))
        intensity = self._rate(born[parent] + age) * self._infectiousness(age)
        if (intensity > bound).any():
            raise UnreliableResult(
                f"rate x infectiousness spikes to {intensity.max():g} for less than 1/10,000 of "
                "the horizon, too briefly to simulate exactly. Widen the spike."
            )
        kept = bound * rng.random(len(parent)) < intensity
        return parent[kept], (born[parent] + age)[kept]
