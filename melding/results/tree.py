"""Everything about a run, as the DataTree that users get and store."""

from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from melding.arrays import resample
from melding.errors import UnreliableResult
from melding.plan import Role
from melding.results.pooled_prior import pooled_prior
from melding.results.posterior import ATTACHED, posterior_and_error
from melding.sources.melded import FORMAT_VERSION
from melding.staged import checks
from melding.staged.attach import attachment_error
from melding.staged.outcome import Outcome
from melding.staged.run import Run, Settings, relied_on
from melding.staged.verdict import complaints

KEPT_SOURCE_DRAWS = 1000


def finished_fit(run: Run, label: str = "") -> xr.DataTree:
    outcome = run.finish()
    found = complaints(outcome)
    return unless_refused(to_tree(outcome, run.settings, run.repairs, bool(found)), found, label)


def unless_refused(fit: xr.DataTree, found: list[str], label: str) -> xr.DataTree:
    """``found`` holds the complaints against the fit."""
    if found:
        fit.attrs["refused"] = "\n".join(found)
        raise UnreliableResult(f"Under {label!r}: " * bool(label) + "\n".join(found[:3]), fit)
    return fit


def to_tree(outcome: Outcome, settings: Settings, repairs: list[str], refused: bool) -> xr.DataTree:
    stage = outcome.stage
    posterior, error = posterior_and_error(outcome, settings)
    reasons = {name: stage.stage_one.fit(name).approximate for name in relied_on(stage.plan)}
    approximate = "; ".join(f"{name!r}: {reason}" for name, reason in reasons.items() if reason)
    if approximate:
        posterior.attrs["approximate"] = approximate
    for name in stage.plan.named(Role.MESSAGE):
        for variable in posterior.data_vars.values():
            if str(variable.name).startswith(f"{name}::"):
                variable.attrs["approximate"] = ATTACHED
    groups = {
        "posterior": posterior,
        "mcse_mean": error,
        "stages": _stages(outcome),
        "densities": _densities(outcome),
        "error_shares": _error_shares(outcome),
        "stage_one": _source_draws(outcome),
        "pooled_prior": None if refused else pooled_prior(stage),
    }
    tree = xr.DataTree.from_dict({name: group for name, group in groups.items() if group})
    tree.attrs = {
        "melding_format": FORMAT_VERSION,
        "melding_version": version("markov-melding"),
        "random_seed": str(stage.stage_one.runner.seed),
        "method": "staged",
        "update": "plain" if settings.plain else "carried",
        "pooling": repr(stage.plan.rule),
        "plan": str(stage.plan),
        "repairs": "\n".join(repairs),
        "approximate": approximate,
    }
    return tree


def _table(rows: dict[str, dict[str, Any]], index: str) -> xr.Dataset:
    frame = pd.DataFrame.from_dict(rows, orient="index")
    columns = {name: (index, np.array(list(frame[name]))) for name in frame}
    return xr.Dataset(columns, {index: list(rows)})


def _stages(outcome: Outcome) -> xr.Dataset:
    stage = outcome.stage
    rows: dict[str, dict[str, Any]] = {}
    for name, source in stage.graph.sources.items():
        draws, index = stage.stage_one.fit(name), outcome.attached[name].index
        rows[name] = {
            "role": str(stage.plan.roles[name]),
            "draws": len(draws),
            "ess": draws.worth,
            "r_hat": draws.r_hat.max(),
            "divergent": draws.divergent,
            **dict.fromkeys(["distinct", "overlap", "k_hat", "edge_mass", "attachment"], np.nan),
        }
        if stage.plan.roles[name] == Role.MESSAGE and index is not None:
            rows[name]["distinct"] = len(np.unique(index))
            rows[name]["attachment"] = attachment_error(source, draws, index, stage.rng)
    for number, supplied in enumerate(stage.supplied):
        rows[supplied.submodel] |= vars(checks.check_supply(stage, number))
    rows["::stage two"] = {
        "role": "meld",
        "draws": stage.sampler.sweeps,
        "ess": outcome.shared.ess(outcome.shared.stage_two).min(),
        "r_hat": outcome.r_hat.max(),
        "divergent": stage.sampler.divergent,
    }
    return _table(rows, "stage")


def _densities(outcome: Outcome) -> xr.Dataset:
    stage = outcome.stage
    cover = checks.check_cover(stage)
    rows = {
        stage.stage_one.describe(key): {
            "submodel": key.submodel,
            "method": marginal.method,
            "draws": len(stage.stage_one.draws.get(key, ())),
            "uncovered": cover[key].uncovered if key in cover else 0.0,
        }
        for key, marginal in stage.marginals.items()
    }
    return _table(rows, "density")


def _error_shares(outcome: Outcome) -> xr.Dataset:
    budget, stage = outcome.shared, outcome.stage
    parts = {stage.stage_one.describe(key): part for key, part in budget.earlier.items()}
    shares = np.maximum([budget.stage_two, *parts.values()], 0)
    squares = outcome.errors.budget((stage.points - stage.points.mean(axis=0)) ** 2)
    return xr.Dataset(
        {
            "share": (("origin", "column"), shares / np.maximum(shares.sum(axis=0), 1e-300)),
            "ess_of_variance": ("column", squares.ess(squares.total)),
        },
        {"origin": ["stage two", *parts], "column": stage.graph.column_names},
    )


def _source_draws(outcome: Outcome) -> xr.Dataset:
    """Each sub-model's own posterior of its shared columns, with one entry for each pair."""
    stage = outcome.stage
    graph, values = stage.graph, []
    for draws in stage.stage_one.first.values():
        values.append(draws.shared[resample(draws.weights, KEPT_SOURCE_DRAWS, stage.rng)])
    pairs = [(name, graph.column_names[c]) for name, own in graph.columns.items() for c in own]
    submodels, columns = map(list, zip(*pairs, strict=True))
    return xr.Dataset(
        {"value": (("sample", "entry"), np.hstack(values))},
        {"submodel": ("entry", submodels), "column": ("entry", columns)},
    )
