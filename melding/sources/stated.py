"""The part of a source that takes its prior from ``prior=``."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from melding.errors import SpecificationError
from melding.quantities import Layout, Local, Quantity, Supports, columns_of, with_supports
from melding.sources.base import Draws, Marginal, Source
from melding.sources.datasets import load_group, named_variables
from melding.sources.priors import StatedPrior, is_stated
from melding.sources.selection import inputs_of, select
from melding.sources.weights import weighted
from melding.support import Support


class StatedSource(Source):
    """A source whose prior is stated as distributions, or given as draws."""

    prior: Any = None
    layouts: Mapping[str, Layout] = {}  # of its variables, which prior draws are aligned to

    def declare(
        self,
        shared: Mapping[str, Local],
        quantities: Sequence[Quantity],
        prior: Any,
        supports: Supports,
    ) -> None:
        """Set the quantities, narrowed by ``support=`` and the prior, and the prior itself."""
        quantities = with_supports(self.name, quantities, supports)
        if is_stated(prior):
            prior = StatedPrior.parse(self.name, prior, quantities)
        elif prior is not None and not hasattr(prior, "marginal"):
            prior = self._prior_draws(shared, quantities, prior)
        if hasattr(prior, "marginal"):
            quantities = _narrowed(quantities, prior.support)
        self.quantities, self.prior = quantities, prior

    def _prior_draws(
        self, shared: Mapping[str, Local], quantities: Sequence[Quantity], prior: Any
    ) -> Draws:
        if isinstance(prior, str) and "(" in prior and not os.path.exists(prior):
            raise SpecificationError(
                f"Sub-model {self.name!r}: prior={prior!r} is not a file. In Python, give a frozen "
                "SciPy distribution, such as scipy.stats.norm(0, 2)."
            )
        tree, dataset = load_group(f"{self.name} (prior=)", prior, "prior", "posterior")
        layouts = {q.name: q.layout for q in quantities} | dict(self.layouts)
        layouts |= {
            q.variable: q.layout
            for q in quantities
            if q.variable and q.variable not in self.layouts
        }
        variables = named_variables(dataset, layouts)
        # Prior draws may carry the shared names, where the fit has local ones.
        names = {
            q.name: q.name
            if q.name in variables and not inputs_of(shared[q.name], q, variables) <= set(variables)
            else shared[q.name]
            for q in quantities
        }
        found, values = select(f"{self.name} (prior draws)", names, variables)
        for ours, theirs in zip(quantities, found, strict=True):
            if ours.layout.shape != theirs.layout.shape:
                raise SpecificationError(
                    f"Sub-model {self.name!r}: {ours.name!r} has shape {ours.layout.shape}, but "
                    f"{theirs.layout.shape} in the prior draws. Give draws of the same model."
                )
        if np.isnan(values).any():
            raise SpecificationError(
                f"Sub-model {self.name!r}: the prior draws of {list(shared)} have missing values. "
                "Remove or mend those draws."
            )
        chains = np.clip(values, -1e100, 1e100).reshape(dataset.sizes["chain"], -1, values.shape[1])
        draws = Draws.from_chains(chains, chains[..., :0])
        # A fit's weights belong to its posterior, not to a prior group beside it.
        return (
            draws
            if "prior" in tree.children
            else weighted(self.name, draws, tree, chains.shape[:2])
        )

    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        return None if isinstance(self.prior, Draws) else self.prior.marginal(columns)

    def given_prior(self) -> Draws | None:
        return self.prior if isinstance(self.prior, Draws) else None

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        return self.prior.sample(columns, size, rng)


def _narrowed(quantities: Sequence[Quantity], support: Support) -> tuple[Quantity, ...]:
    return tuple(
        replace(quantity, support=quantity.support & support[own])
        for quantity, own in zip(quantities, columns_of(quantities), strict=True)
    )
