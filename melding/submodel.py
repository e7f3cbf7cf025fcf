"""A sub-model, and the ways to make one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from melding.errors import SpecificationError
from melding.plates.draws import DrawnPlate
from melding.quantities import Bounds, Shared, Supports
from melding.sources.base import Source
from melding.sources.draws import DrawsSource
from melding.sources.logp import LogpSource
from melding.sources.published import PublishedSource


@dataclass(frozen=True, repr=False)
class Submodel:
    """One Bayesian model, and the quantities that it shares with others.

    In every constructor, ``shared`` is a list of names, or a mapping from shared names to local
    ones. A local name may pick an element (``"theta[2]"``, from 0, or ``"theta[label]"``), or be
    a function of the mapping of local variables. ``support`` maps shared names to
    ``(lower, upper)``, where the bounds cannot be read off.
    """

    source: Source

    def __post_init__(self) -> None:
        name = self.source.name
        if not isinstance(name, str) or not name.strip() or "::" in name or "/" in name:
            raise SpecificationError(
                f"{name!r} cannot name a sub-model in a saved fit. Use text without '/' or '::'."
            )

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def shared(self) -> list[str]:
        return [quantity.name for quantity in self.source.quantities]

    def __repr__(self) -> str:
        return f"Submodel({self.name!r}, shared={self.shared})"

    @classmethod
    def from_pymc(
        cls,
        name: str,
        model: Any,
        shared: Shared,
        posterior: Any = None,
        *,
        prior: Any = None,
        prior_potentials: Sequence[str] | None = None,
        support: Supports = None,
        plate: str | None = None,
    ) -> Submodel:
        """A PyMC model, which is copied as it stands and never changed.

        ``posterior`` is a fit of it that already exists. ``prior`` states the prior of the shared
        quantities, as in :meth:`from_draws`, in place of working it out. ``prior_potentials``
        lists the Potentials that belong to the prior; the rest are likelihood. ``plate`` names a
        dimension whose members are independent, outright or given the variables that lack it.
        """
        from melding.pymc.source import PyMCSource

        return cls(
            PyMCSource(name, model, shared, posterior, prior, prior_potentials, support, plate)
        )

    @classmethod
    def from_draws(
        cls,
        name: str,
        shared: Shared,
        posterior: Any,
        prior: Any = None,
        *,
        support: Supports = None,
        weights: Any = None,
        plate: str | None = None,
    ) -> Submodel:
        """A fit from any tool.

        ``posterior`` is a DataTree, a path, a table, or a mapping of names to arrays shaped
        (chain, draw, ...). ``prior`` is the prior that the fit gave the shared quantities: draws in
        the same forms, a frozen SciPy distribution, a mapping of names to independent ones, or
        ``"flat"``. It defaults to the prior stored with the fit. ``weights`` has one per draw.
        ``plate`` names a dimension whose members are independent in the fit and its prior.
        """
        source = DrawsSource(name, shared, posterior, prior, support, weights)
        if plate is not None:
            source.members = DrawnPlate(source, plate).members
        return cls(source)

    @classmethod
    def from_summary(
        cls,
        name: str,
        shared: Shared,
        estimate: Any,
        interval: tuple[Any, Any],
        *,
        prior: Any = None,
        level: float = 0.95,
        scale: str = "identity",
    ) -> Submodel:
        """A published estimate and interval, normal on the "identity", "log" or "logit" scale.

        Give the numbers as published. ``prior="flat"`` means flat on that scale, which suits a
        confidence interval.
        """
        return cls(PublishedSource(name, shared, estimate, interval, level, scale, prior))

    @classmethod
    def from_logp(
        cls,
        name: str,
        logp: Callable[[Mapping[str, Any]], float],
        parameters: Mapping[str, Bounds],
        shared: Shared,
        *,
        prior: Any = None,
        support: Supports = None,
    ) -> Submodel:
        """A Python function that gives the log of prior times likelihood, up to a constant.

        ``parameters`` maps each name to ``(lower, upper)``, with None for an open end; array
        bounds make an array parameter. ``logp`` takes a mapping of those names to values.
        ``prior`` is the prior that ``logp`` gives the shared quantities.
        """
        return cls(LogpSource(name, logp, parameters, shared, prior, support))

    @classmethod
    def from_forward_model(
        cls,
        name: str,
        forward: Callable[..., Any],
        shared: Shared,
        *,
        prior: Mapping[str, Any],
        observed: Any,
        noise_sd: Any = None,
        noise: Any = None,
        vectorized: bool = False,
        failure_means_impossible: bool = False,
        fitter: Any = None,
        posterior: Any = None,
        support: Supports = None,
        executor: Any = None,
    ) -> Submodel:
        """A simulator: any function from a mapping of parameters to predicted observations.

        The model is described as for :class:`melding.fitters.ForwardProblem`. ``shared`` may name
        parameters, ``"prediction"`` or other outputs. ``fitter`` comes from :mod:`melding.fitters`,
        ``posterior`` is a fit that already exists, and the solves run through ``executor``.
        """
        from melding.sources.forward import ForwardSource

        model = {"forward": forward, "prior": prior, "observed": observed, "vectorized": vectorized}
        model |= {"noise_sd": noise_sd, "noise": noise}
        model |= {"failure_means_impossible": failure_means_impossible}
        use = {"fitter": fitter, "posterior": posterior, "support": support, "executor": executor}
        return cls(ForwardSource(name, shared, model, **use))

    @classmethod
    def from_pints(
        cls,
        name: str,
        log_posterior: Any,
        parameters: Sequence[str],
        shared: Shared,
        *,
        failure_means_impossible: bool = False,
        **options: Any,
    ) -> Submodel:
        """A ``pints.LogPosterior``. ``parameters`` names its entries, noise included.

        ``options`` are ``fitter``, ``posterior``, ``support`` and ``executor``, as in
        :meth:`from_forward_model`.
        """
        from melding.sources.pints import PintsSource

        model = {"log_posterior": log_posterior, "names": parameters}
        model |= {"failure_means_impossible": failure_means_impossible}
        return cls(PintsSource(name, model, shared, **options))
