"""What a meld needs to be sampled: the factor that pooling adds, and each sub-model's role."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum

from melding.errors import SpecificationError
from melding.graph import Graph
from melding.pooling.rule import Factor, Key, PoolingRule, Power, Priors, merged
from melding.sources.base import Marginal, Source

MAX_ESTIMATED = 200  # columns in one estimated density
SHORT_GRAPH = 8  # links


class Role(StrEnum):
    SUPPLIER = "supplier"  # its stage-one draws are the proposals
    EVALUATED = "evaluated"  # its density is evaluated, and its parameters sampled, in stage two
    MESSAGE = "message"  # an estimate of its posterior marginal stands in for it


def assign_roles(
    graph: Graph,
    merit: Callable[[Source], float],
    easy: Collection[str] = (),
    bound: Collection[str] = (),
) -> dict[str, Role]:
    """Give each column at most one supplier. A sub-model with no merit does not supply.

    ``easy`` names those that are known to be cheap to sample again, and ``bound`` those that
    cannot send a message.
    """
    merits = {name: merit(source) for name, source in graph.sources.items()}

    rivals: dict[str, set[str]] = {name: set() for name in graph.sources if merits[name] > 0}
    for link in graph.links:
        able = rivals.keys() & link.submodels
        for name in able:
            rivals[name] |= able

    def priority(name: str) -> tuple[tuple[bool, ...], float, str]:
        # Those with no exact alternative come first, then those that are dear to run again. Among
        # equals, one that shuts out few others leaves fewer sub-models to be approximated.
        source, worth = graph.sources[name], merits[name] / max(len(rivals[name]), 1)
        cheap = source.evaluable and name in easy
        need = name not in bound, source.evaluable, not source.costly, source.given is None, cheap
        return need, -worth, name

    roles = {n: Role.EVALUATED if s.evaluable else Role.MESSAGE for n, s in graph.sources.items()}
    while rivals:
        roles[best := min(rivals, key=priority)] = Role.SUPPLIER
        settled = rivals[best] | {best}
        rivals = {name: own - settled for name, own in rivals.items() if name not in settled}
    return roles


def is_better_evaluated(graph: Graph, source: Source) -> bool:
    """Whether it is a small model inside a long graph.

    Its draws would have to suit neighbours on every side, and it is cheap to evaluate.
    """
    long = len(graph.links) > SHORT_GRAPH and source.evaluable and source.given is None
    inside = long and sum(source.name in link.submodels for link in graph.links) > 1
    return inside and source.is_small()


def posterior_key(graph: Graph, name: str) -> Key:
    """With no data, the posterior is the prior, and the two cancel exactly."""
    source = graph.sources[name]
    return Key(name, tuple(graph.columns[name].tolist()), source.has_data)


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    rule: PoolingRule
    pool: list[Factor]
    roles: Mapping[str, Role]

    @classmethod
    def make(cls, graph: Graph, rule: PoolingRule) -> Plan:
        """Plan before any fit, and refuse now what would fail later."""
        if not isinstance(rule, PoolingRule) or isinstance(rule, type):
            raise SpecificationError(
                f"{rule!r} is not a pooling rule. Give one such as pooling.Logarithmic()."
            )
        roles = assign_roles(graph, lambda source: _merit_unseen(graph, source))
        plan = cls(graph, rule, merged(rule.factors(Priors(graph))), roles)
        for factor in plan.correction:
            for key in factor.keys:
                plan._check(key, factor.needs_normalised)
        return plan

    @property
    def correction(self) -> list[Factor]:
        """The pooled prior over the product of the sub-models' own."""
        priors = Priors(self.graph)
        return merged([*self.pool, *(Power(priors.of(name), -1) for name in self.graph.sources)])

    @property
    def factors(self) -> list[Factor]:
        """Everything in stage two's target that is a function of the shared columns alone."""
        messages = [Power(posterior_key(self.graph, name)) for name in self.named(Role.MESSAGE)]
        return merged([*self.correction, *messages])

    def named(self, role: Role) -> list[str]:
        return [name for name, own in self.roles.items() if own == role]

    def exact(self, key: Key) -> Marginal | None:
        source = self.graph.sources[key.submodel]
        return None if key.posterior else source.exact_prior(self.graph.local(*key[:2]))

    def _is_averaged(self, key: Key) -> bool:
        common = self.graph.sources[key.submodel].common
        return common is not None and common.averages(self.graph.local(*key[:2]))

    def _check(self, key: Key, needs_normalised: bool) -> None:
        marginal = self.exact(key)
        context = f"Sub-model {key.submodel!r}: the prior of {self.graph.label(key.columns)!r}"
        if marginal is None and len(key.columns) > MAX_ESTIMATED and not self._is_averaged(key):
            raise SpecificationError(
                f"{context} would be estimated in {len(key.columns)} dimensions, past the limit of "
                f"{MAX_ESTIMATED}. State it with prior=, or let this sub-model be the dictator."
            )
        if marginal is not None and needs_normalised and not marginal.normalised:
            raise SpecificationError(
                f"{context} is {'flat' if marginal.flat else 'known only up to a constant'}, and "
                f"{self.rule!r} needs it normalised. Give a proper prior with prior=, or use "
                "logarithmic or dictatorial pooling."
            )

    def __str__(self) -> str:
        graph = self.graph
        lines = [f"Pooling: {self.rule!r}", "Stage one, each by itself:"]
        for name, source in graph.sources.items():
            fitted = "use the given draws" if source.given else "fit"
            lines.append(f"  {name}: {fitted if source.has_data else 'draw from the prior'}")
        keys = dict.fromkeys(key for factor in self.factors for key in factor.keys)
        lines.append("Densities:" if keys else "Densities: none needed")
        for key in keys:
            kind = "posterior" if key.posterior else "prior"
            how = "exact" if self.exact(key) else "estimated"
            lines.append(f"  {key.submodel}: {kind} of {graph.label(key.columns)}, {how}")
        lines.append("Stage two:")
        for link in graph.links:
            parts = [f"{name} ({self.roles[name]})" for name in link.submodels]
            direct = all(self.roles[name] != Role.SUPPLIER for name in link.submodels)
            lines.append(f"  {link.label}{', sampled directly' * direct}: {', '.join(parts)}")
        return "\n".join(lines)

    __repr__ = __str__


def _merit_unseen(graph: Graph, source: Source) -> float:
    """A supply thins out with each dimension and each other source that it must satisfy."""
    own = [link for link in graph.links if source.name in link.submodels]
    demands = sum(len(link.columns) * (len(link.submodels) - 1) for link in own)
    useful = (source.has_data or not source.evaluable) and not is_better_evaluated(graph, source)
    return 1 / demands if useful and 0 < demands <= 12 else 0.0
