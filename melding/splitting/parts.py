"""One side of a cut as a PyMC model of its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pymc as pm
import pytensor.tensor as pt

from melding.pymc.bounded import flat_variable
from melding.pymc.snapshot import Snapshot
from melding.pymc.transplant import Transplant, empty_model
from melding.splitting.cuts import Cut, Side
from melding.splitting.links import Link
from melding.submodel import Submodel


class Part:
    def __init__(
        self,
        snapshot: Snapshot,
        cut: Cut,
        side: Side,
        links: Mapping[str, Link],
        fractionated: bool,
    ) -> None:
        self.cut, self.side, self.fractionated = cut, side, fractionated
        dependence = self.dependence = cut.dependence
        self.links = [links[node] for node in dependence.sorted(side.cuts)]
        self.name = self._name()
        self.model = empty_model()
        self.transplant = Transplant(snapshot, self.model)
        self.borrowed: list[str] = []  # shared names whose priors here must be divided out
        self.prior_shares: list[str] = []
        for name in dependence.observed.keys() - side.terms:
            rv = dependence.observed[name]
            self.transplant.replace(rv, self.transplant.copy(snapshot.value_of[rv]))
        with self.model:
            self._add_terms()

    def _name(self) -> str:
        dependence, terms = self.dependence, self.side.terms
        held = terms & dependence.observed.keys() or terms & dependence.evidence
        name = dependence.sorted(held)[0] if held else f"{dependence.sorted(terms)[-1]}_prior"
        return name.replace("::", "_").replace("/", "_")

    def _add_terms(self) -> None:
        dependence, transplant = self.dependence, self.transplant
        opened = [
            link
            for link in self.links
            if link.node.name in self.side.inherited or (self.fractionated and link.is_root)
        ]
        for link in opened:
            self._open(link)
        for name in dependence.sorted(self.side.terms - {link.node.name for link in opened}):
            if name in dependence.free:
                transplant.add_free(dependence.free[name])
            elif name in dependence.observed:
                transplant.add_observed(dependence.observed[name])
            elif name in dependence.potentials:
                transplant.add_potential(dependence.potentials[name])
            else:
                transplant.add_deterministic(dependence.derived[name])
        for link in self.links:
            if link not in opened:
                value = transplant.copy(link.expression)
                if link.transform is not None:
                    pm.Deterministic(link.local, value)
                if self.fractionated and link.rough_prior:
                    self._add_share(link, link.rough_prior.log_density(value), less=1)

    def _open(self, link: Link) -> None:
        """Make a cut node a variable with no parents."""
        transplant, node = self.transplant, link.node
        if link.is_root and not self.fractionated:
            transplant.add_free(node)
            self.borrowed.append(link.name)
            return
        dims = transplant.dims(link.layout.dims, link.layout.coords, link.layout.shape)
        if self.fractionated or link.rough_prior is None:
            value = flat_variable(link.local, link.support, link.start, dims)
        else:
            value = link.rough_prior.variable(link.local, link.start, dims)
            self.borrowed.append(link.name)
        blank = value.type()
        transplant.replace(blank, value)
        restored = transplant.copy(link.restored(blank))
        transplant.replace(node, restored)
        if node.name in self.dependence.aliases:
            transplant.replace(self.dependence.aliases[node.name], restored)
        if self.fractionated and link.is_root:
            self._add_share(link, transplant.log_terms([node])[0])
        elif self.fractionated and link.rough_prior:
            self._add_share(link, link.rough_prior.log_density(value))

    def _add_share(self, link: Link, log_prior: Any, less: int = 0) -> None:
        share = 1 / len(self.cut.holders(link.node.name)) - less
        self.prior_shares.append(f"{link.local}_prior_share")
        pm.Potential(self.prior_shares[-1], share * pt.sum(log_prior))

    def can_compute(self, name: str) -> bool:
        return self.dependence.inputs(name, self.cut.nodes) <= self.side.terms | self.side.cuts

    def submodel(self) -> Submodel:
        # Beyond a cut, a Potential acts on the cut node as data do.
        decided = bool(self.side.inherited or self.prior_shares)
        return Submodel.from_pymc(
            self.name,
            self.model,
            {link.name: link.local for link in self.links},
            prior_potentials=self.prior_shares if decided else None,
            support={link.name: link.bounds for link in self.links},
        )
