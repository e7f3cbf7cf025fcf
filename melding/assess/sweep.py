"""How far the results move as the pooling weights do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd

from melding import progress
from melding.arrays import Array
from melding.assess.evidence import evidence
from melding.assess.reweight import Anchor, Reweighted, Reweighter
from melding.errors import SpecificationError
from melding.graph import Graph
from melding.plan import Plan
from melding.pooling import Linear, Logarithmic, PoolingRule, Priors
from melding.pooling.normaliser import Normaliser
from melding.pooling.uncertain import weights_around
from melding.quantities import unknown_name
from melding.results.posterior import own_name, shared_variables
from melding.staged.error import Use
from melding.staged.stage_one import StageOne

MOST_POINTS = 1001
RULES: dict[str, Callable[..., PoolingRule]] = {"logarithmic": Logarithmic, "linear": Linear}

type Path = str | Callable[[float], PoolingRule] | None


@dataclass(frozen=True, repr=False)
class Sweep:
    """``table`` is by (weight, variable), ``points`` by weight and ``movement`` by variable."""

    table: pd.DataFrame
    points: pd.DataFrame
    movement: pd.DataFrame
    label: str  # what the weight is, as for an axis

    def __repr__(self) -> str:
        weights, runs = self.points.index, self.points["run"].nunique()
        return (
            f"{self.label}, from {weights[0]:g} to {weights[-1]:g}: {len(weights)} points from "
            f"{runs} run{'s' * (runs > 1)}\n{self.movement.to_string(float_format='{:.3g}'.format)}"
        )


def plan_sweep(
    graph: Graph, path: Path, weights: int | Sequence[float], rule: str | None, own: PoolingRule
) -> tuple[dict[float, Plan], str]:
    """A plan for each weight, from the middle outwards, and the weight's description."""
    rule = rule or ("linear" if isinstance(own, Linear) else "logarithmic")
    if not isinstance(rule, str) or rule not in RULES:
        raise unknown_name("sweep: there is no rule", rule, RULES)
    if path is None and len(graph.sources) > 2:
        raise SpecificationError(
            f"sweep: name the sub-model whose weight is to vary, one of {list(graph.sources)[:12]}."
        )
    label = "Weight"
    if not callable(path):
        name = next(iter(graph.sources)) if path is None else path
        label = f"Weight of {name} in {rule} pooling"
        path = partial(_around, RULES[rule], Priors(graph), name)
    grid = _grid(weights)
    middle = grid[len(grid) // 2]
    return {
        w: Plan.make(graph, path(w)) for w in sorted(grid, key=lambda w: abs(w - middle))
    }, label


def _around(rule: Callable[..., PoolingRule], priors: Priors, name: str, w: float) -> PoolingRule:
    return rule(weights_around(priors, name, w))


def _grid(weights: int | Sequence[float]) -> list[float]:
    try:
        if isinstance(weights, Integral):
            grid = np.linspace(0, 1, min(int(weights), MOST_POINTS + 1)).round(12)
        else:
            grid = np.unique(np.asarray(weights, float))
    except (TypeError, ValueError):
        grid = np.zeros(0)
    if not 2 <= len(grid) <= MOST_POINTS or not np.isfinite(grid).all():
        raise SpecificationError(
            f"sweep: weights is {weights!r}. Give the number of points, from 2 to {MOST_POINTS}, "
            "or a list of that many different weights."
        )
    return grid.tolist()


class Block(NamedTuple):
    """Variables whose errors have the same sources."""

    labels: list[str]
    values: Array  # (draw, label)
    order: Array  # sorts each column
    attached: Use | None


def _blocks(anchor: Anchor, names: Sequence[str] | None) -> list[Block]:
    outcome = anchor.outcome
    groups = [(shared_variables(anchor.plan.graph, anchor.points), None)]
    for owner, own in outcome.attached.items():
        use = None if own.index is None else outcome.errors.use(owner, own.index)
        groups.append(({own_name(owner, name): v for name, v in own.variables.items()}, use))  # type: ignore[arg-type]
    known = [name for variables, _ in groups for name in variables]
    for name in set(names or ()) - set(known):
        raise unknown_name("sweep: there is no variable", name, known)
    blocks = []
    for number, (variables, use) in enumerate(groups):
        chosen = {
            name: (layout, values)
            for name, (layout, values) in variables.items()
            if values.dtype.kind in "fiub"
            and (name in names if names else number == 0 or not layout.shape)
        }
        if chosen:
            labels = [e for name, (lay, _) in chosen.items() for e in lay.element_names(name)]
            flat = np.hstack([v.reshape(len(v), -1) for _, v in chosen.values()]).astype(float)
            blocks.append(Block(labels, flat, np.argsort(flat, axis=0), use))
    return blocks


def _summarise(
    result: Reweighted, middle: Reweighted, own: Block, at_middle: Block
) -> pd.DataFrame:
    means = result.means(own.values, own.attached)
    centre = middle.means(at_middle.values, at_middle.attached)
    unit = np.sqrt(middle.weights @ (at_middle.values - centre.mean) ** 2)
    sd, mcse = np.sqrt(result.weights @ (own.values - means.mean) ** 2), np.sqrt(means.variance)
    cumulative, columns = np.cumsum(result.weights[own.order], axis=0), np.arange(len(sd))
    quantiles = {
        f"q{level:02}": own.values[
            own.order[(cumulative < level / 100).sum(axis=0), columns], columns
        ]
        for level in (5, 50, 95)
    }
    return pd.DataFrame(
        {"mean": means.mean, "sd": sd, **quantiles, "mcse_mean": mcse, "ess": (sd / mcse) ** 2}
        | {
            "shift": (means.mean - centre.mean) / unit,
            "shift_mcse": np.sqrt(means.variance_of_change(centre)) / unit,
        },
        own.labels,
    )


def _movement(
    table: pd.DataFrame, results: dict[float, Reweighted], blocks: dict[Anchor, list[Block]]
) -> pd.DataFrame:
    """The distance between each variable's lowest and highest mean, in sds at the middle weight."""
    middle, rows = next(iter(results)), {}
    means, sds = (table[column].unstack("variable") for column in ("mean", "sd"))
    for number, block in enumerate(blocks[results[middle].anchor]):
        for column, label in enumerate(block.labels):
            unit = sds.at[middle, label]
            if not unit > 0:
                continue
            ends = means[label].idxmin(), means[label].idxmax()
            low, high = (
                results[end].means(own.values[:, [column]], own.attached)
                for end in ends
                for own in [blocks[results[end].anchor][number]]
            )
            change, error = (
                (high.mean - low.mean).item(),
                high.variance_of_change(low).item() ** 0.5,
            )
            rows[label] = {
                "shift": change / unit,
                "shift_mcse": error / unit,
                "beyond_error": change > 3 * error,
                "lowest_at": ends[0],
                "highest_at": ends[1],
                "sd_ratio": sds[label].max() / sds[label].min(),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("variable")


def sweep(
    plans: dict[float, Plan],
    label: str,
    one: StageOne,
    names: str | Sequence[str] | None,
    normaliser: Normaliser | None,
) -> Sweep:
    names = [names] if isinstance(names, str) else names
    reweighter, results, blocks, tables = Reweighter(one), {}, {}, {}
    for weight, plan in plans.items():
        result = results[weight] = reweighter.under(plan)
        progress.step(f"Weight {weight:g}")
        if result.anchor not in blocks:
            blocks[result.anchor] = _blocks(result.anchor, names)
        middle = next(iter(results.values()))
        pairs = zip(blocks[result.anchor], blocks[middle.anchor], strict=True)
        with np.errstate(all="ignore"):
            tables[weight] = pd.concat([_summarise(result, middle, *pair) for pair in pairs])
    table = pd.concat(dict(sorted(tables.items())), names=["weight", "variable"])
    points = pd.DataFrame(
        [{"run": r.anchor.number, "k_hat": r.k_hat, "ess": r.ess} for r in results.values()]
    )
    if normaliser is not None:
        points = points.join(evidence(list(results.values()), normaliser))
    points.index = pd.Index(list(results), name="weight")
    return Sweep(table, points.sort_index(), _movement(table, results, blocks), label)
