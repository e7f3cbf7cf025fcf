"""``split`` and ``split_points``."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pymc as pm

from melding.errors import SpecificationError
from melding.meld import Meld
from melding.pooling import Power, Priors, ProductOfExperts
from melding.pooling.rule import Factor
from melding.pymc.snapshot import Snapshot
from melding.quantities import Bounds, unknown_name
from melding.splitting.cuts import Cut, Dependence
from melding.splitting.links import Link
from melding.splitting.parts import Part
from melding.splitting.spanning import SpanningMeld

MAX_COMBINATIONS = 20_000


@dataclass(frozen=True, repr=False)
class OriginalPrior:
    """The product of the parts' priors, less those that they were lent for their cut nodes."""

    borrowed: Mapping[str, Sequence[str]]

    def factors(self, priors: Priors) -> list[Factor]:
        factors = ProductOfExperts().factors(priors)
        for part, names in self.borrowed.items():
            if columns := [c for name in names for c in priors.graph.quantities[name]]:
                factors.append(Power(priors.of(part, columns), -1))
        return factors

    def __repr__(self) -> str:
        return "OriginalPrior()"


def split(
    model: Any,
    at: str | Sequence[str],
    *,
    prior: str = "whole",
    support: Mapping[str, Bounds] | None = None,
) -> Meld:
    """Cut a PyMC model at free variables or Deterministics, into a Meld with the same posterior.

    Each part is named after its first observed variable. With ``prior="whole"`` one part owns
    each cut node's prior; with ``"fractionated"`` the k parts that share it each take its k-th
    root, unless its tails are too heavy for that. ``support`` gives cut nodes bounds that hold but
    cannot be read off the model.
    """
    dependence = _dependence(model)
    nodes = [at] if isinstance(at, str) else list(at) if hasattr(at, "__iter__") else []
    if not nodes or not all(isinstance(node, str) for node in nodes):
        raise SpecificationError(f"at is {at!r}. Give the names of the variables to cut at.")
    if prior not in ("whole", "fractionated"):
        raise unknown_name("There is no prior", prior, ["whole", "fractionated"])
    dependence.check_names(nodes)
    if not isinstance(support := support or {}, Mapping):
        raise SpecificationError(f"support is {support!r}. Map each name to (lower, upper).")
    for name in support.keys() - set(nodes):
        raise unknown_name("support= names the uncut", name, nodes)
    cut = Cut(dependence, nodes)
    cut.check()

    snapshot = Snapshot(model)
    links = {
        node: Link(snapshot, dependence.named[node], dependence.is_root(node), support.get(node))
        for node in cut.nodes
    }
    fractionated = prior == "fractionated" and all(
        link.can_fractionate(len(cut.holders(node))) for node, link in links.items()
    )
    parts = [Part(snapshot, cut, side, links, fractionated) for side in cut.sides]
    spanning = []
    for name, variable in dependence.derived.items():
        if name not in cut.nodes:
            if home := next((part for part in parts if part.can_compute(name)), None):
                home.transplant.add_deterministic(variable)
            else:
                spanning.append(variable)
    borrowed = {part.name: part.borrowed for part in parts if part.borrowed}
    rule = OriginalPrior(borrowed) if borrowed else ProductOfExperts()
    submodels = [part.submodel() for part in parts]
    if not spanning:
        return Meld(submodels, rule)
    homes = {name: f"{part.name}::{name}" for part in parts for name in part.side.terms}
    homes |= {node: link.name for node, link in links.items() if link.transform is None}
    return SpanningMeld(submodels, rule, snapshot, spanning, homes)


def split_points(model: Any, together: int = 1) -> list[Any]:
    """The names at which ``split`` can cut the model, one at a time.

    With ``together`` above 1, tuples follow of up to that many names that only work together.
    """
    dependence = _dependence(model)
    candidates = dependence.candidates
    if not isinstance(together, int) or together < 1:
        raise SpecificationError(f"together is {together!r}. Give a whole number, at least 1.")
    sizes = range(1, min(together, len(candidates)) + 1)
    if sum(math.comb(len(candidates), size) for size in sizes) > MAX_COMBINATIONS:
        raise SpecificationError(
            f"{len(candidates)} variables, up to {together} together, are past the limit of "
            f"{MAX_COMBINATIONS:,} cuts to try. Lower together=, or give split a cut to check."
        )
    found: list[tuple[str, ...]] = []
    for size in sizes:
        for nodes in itertools.combinations(candidates, size):
            if not any(set(smaller) < set(nodes) for smaller in found):
                found += [] if Cut(dependence, nodes).idle else [nodes]
    return [nodes if len(nodes) > 1 else nodes[0] for nodes in found]


def _dependence(model: Any) -> Dependence:
    if not isinstance(model, pm.Model):
        raise SpecificationError(f"Only a pm.Model can be split, not a {type(model).__name__}.")
    return Dependence(model)
