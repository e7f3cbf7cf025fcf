"""Run NUTS on a renewal model, and turn draws into daily curves and replicated data."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import arviz_stats
import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from arviz_base import from_dict
from pytensor.compile.mode import Mode
from scipy import optimize

from melding import SpecificationError, UnreliableResult

from .coordinates import use_log_incidence
from .timeline import Timeline

# (multiple of the draws, warm-up), tried in turn. Longer runs are thinned.
_ATTEMPTS = ((1, 600), (2, 1000), (4, 2000))
_MANY_PARAMETERS = 120


def compile_model(model: pm.Model, generation: np.ndarray) -> Any:
    use_log_incidence(model, generation)
    free = [variable.name for variable in model.free_RVs]
    return nutpie.compile_pymc_model(model, var_names=free, jitter_rvs=set())


def log_density(compiled: Any, point: np.ndarray) -> tuple[float, np.ndarray]:
    """The log density and its gradient, through nutpie's C function: its Python one recompiles."""
    arrays = np.array(point), np.zeros(len(point)), np.zeros(1)
    pointers = (np.ctypeslib.as_ctypes(array) for array in arrays)
    failed = compiled.compiled_logp_func.ctypes(
        len(point), *pointers, compiled.user_data.ctypes.data
    )
    return (-1e100, np.zeros(len(point))) if failed else (arrays[2][0], arrays[1])


def _started_near_the_mode(compiled: Any) -> Any:
    """From far away, some chains overshoot to a wildly swinging R and never come back."""

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = log_density(compiled, point)
        return -value, -gradient

    start = compiled.initial_point_func(0)
    mode = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 1000}).x
    return replace(
        compiled, initial_point_func=lambda seed: np.random.default_rng(seed).normal(mode, 0.01)
    )


def sample(compiled: Any, draws: int, chains: int, rng: np.random.Generator) -> xr.DataTree:
    compiled, target_accept = _started_near_the_mode(compiled), 0.85
    for thin, tune in _ATTEMPTS:
        # A low-rank metric copes with vague data, but only a diagonal one has a linear cost.
        diagonal = compiled.n_dim > _MANY_PARAMETERS and thin < _ATTEMPTS[-1][0]
        fit = nutpie.sample(
            compiled,
            draws=draws * thin,
            tune=tune,
            chains=chains,
            seed=int(rng.integers(2**31)),
            adaptation="diag" if diagonal else "low_rank",
            target_accept=target_accept,
            maxdepth=8,
            save_warmup=False,
            progress_bar=False,
        )
        divergent = float(fit["sample_stats"]["diverging"].mean())
        fit = fit.isel(draw=slice(None, None, thin))
        r_hats = arviz_stats.rhat(fit["posterior"].to_dataset()).fillna(np.inf).max().to_pandas()
        if r_hats.max() < 1.01 and divergent < 0.005:
            fit["sample_stats"].attrs |= {"divergent_share": divergent, "r_hat": r_hats.max()}
            return fit
        if divergent >= 0.005:
            target_accept = 1 - (1 - target_accept) / 3
    raise UnreliableResult(
        f"The renewal model did not converge: R-hat is {r_hats.max():.3f} for "
        f"{r_hats.idxmax()!r}, and {divergent:.1%} of transitions diverged. Ask for more draws, "
        "use negative binomial noise, space the knots more widely, or tighten vague priors.",
        fit,
    )


def predict(
    model: pm.Model, timeline: Timeline, fit: xr.DataTree, rng: np.random.Generator
) -> xr.DataTree:
    posterior = fit["posterior"].to_dataset()
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    free = {}
    for variable in model.free_RVs:
        values = _find(posterior, model, variable.name)
        values = values.reshape(chains * draws, *values.shape[2:])
        if continuation := timeline.continuations.get(variable.name):
            (dimension,) = model.named_vars_to_dims[variable.name]
            values = continuation(values, len(model.coords[dimension]), rng)
        free[variable.name] = values

    # A few thousand calls take less time than compiling would.
    derived = model.deterministics + model.observed_RVs
    evaluate = pm.compile(
        model.free_RVs,
        derived,
        random_seed=int(rng.integers(2**31)),
        mode=Mode("py", None),
        on_unused_input="ignore",
    )
    try:
        results = [evaluate(*point) for point in zip(*free.values(), strict=True)]
    except ValueError as error:
        raise UnreliableResult(
            f"Some draws grow past what can be simulated ({str(error).splitlines()[0]}). Forecast "
            "fewer days, or give population= and susceptible= so that growth has a limit."
        ) from error
    columns = zip(*results, strict=True)
    stacked = free | {v.name: np.array(x) for v, x in zip(derived, columns, strict=True)}
    arrays = {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in stacked.items()}
    streams = [variable.name for variable in model.observed_RVs]
    replicated = {name: arrays.pop(name) for name in streams}
    return from_dict(
        {
            "posterior": arrays,
            "posterior_predictive": replicated,
            "observed_data": {name: model[f"{name}_data"].get_value() for name in streams},
        },
        coords={name: np.array(labels) for name, labels in model.coords.items()},
        dims={name: list(dims) for name, dims in model.named_vars_to_dims.items()},
    )


def _find(posterior: xr.Dataset, model: pm.Model, name: str) -> np.ndarray:
    """Draws of a variable, which a meld may have named "submodel::variable"."""
    found = [key for key in posterior.data_vars if str(key).split("::")[-1] == name]
    if len(found) != 1:
        raise SpecificationError(
            f"The fit should hold one {name!r}, but holds {found}. Pass a fit of this model."
        )
    draws = posterior[found[0]].transpose("chain", "draw", ...)
    for own, theirs in zip(model.named_vars_to_dims.get(name, ()), draws.dims[2:], strict=False):
        labels = draws[theirs].to_numpy()
        if not np.array_equal(labels, np.array(model.coords[own])[: len(labels)]):
            raise SpecificationError(
                f"The fit's {name!r} runs from {labels[0]} to {labels[-1]}, which does not match "
                "this model. Pass a fit of this model."
            )
    return draws.to_numpy()
