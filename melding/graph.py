"""Who shares what: every shared element is one *column* of the meld."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.plates.members import Member
from melding.quantities import (
    Layout,
    Quantity,
    check_size,
    columns_of,
    consecutive,
    split_index,
    unknown_name,
)
from melding.sources.base import Source
from melding.support import Support

MAX_SUBMODELS = 1000


@dataclass(frozen=True)
class Link:
    """All the columns that one set of sub-models shares."""

    submodels: tuple[str, ...]
    columns: tuple[int, ...]
    label: str


class Graph:
    def __init__(self, sources: Sequence[Source]) -> None:
        _check_names(sources)
        self.members = {s.name: [m.name for m in s.members or [s]] for s in sources}
        self._parents = {m: name for name, members in self.members.items() for m in members}
        self.sources = {m.name: m for source in sources for m in source.members or [source]}
        holders: dict[str, list[tuple[str, Quantity]]] = {}
        for source in sources:
            for quantity in source.quantities:
                holders.setdefault(quantity.name, []).append((source.name, quantity))
        self.layouts = {
            name: _common_layout(held)
            for name, held in holders.items()
            if not _is_element(name, holders)
        }
        sizes = [layout.size for layout in self.layouts.values()]
        check_size("The sub-models share", sum(sizes))
        self.quantities = dict(zip(self.layouts, consecutive(sizes), strict=True))
        self.column_names = [e for n, lay in self.layouts.items() for e in lay.element_names(n)]
        self.columns: dict[str, Array] = {}
        for source in sources:
            columns = self._columns(source)
            for member in source.members or [source]:
                own = member.columns if isinstance(member, Member) else slice(None)
                self.columns[member.name] = columns[own]
        self.support = self._common_support()
        self.links = self.links_among(np.arange(len(self.column_names)))
        self.network = self._network()

    def parent_name(self, name: str) -> str:
        """The sub-model as the user named it: for a plate's member, the whole plate."""
        return self._parents[name]

    def is_mixed_member(self, name: str) -> bool:
        """Whether it is a plate's member with integer and real columns, as when censored.

        No normal describes its draws, and a real column may have an atom, so it has to supply.
        """
        integer = self.support.integer[self.columns[name]]
        return self.parent_name(name) != name and bool(integer.any() and not integer.all())

    def by_member[T](self, named: Mapping[str, T]) -> dict[str, T]:
        """What is given for a plate goes to each member that has nothing of its own."""
        inherited = {m: value for name, value in named.items() for m in self.members.get(name, ())}
        kept = {n: v for n, v in named.items() if n in self.sources or n not in self.members}
        return inherited | kept

    def with_source(self, source: Source) -> Graph:
        """The same graph, with a stand-in for the source of that name."""
        other = copy.copy(self)
        other.sources = self.sources | {source.name: source}
        return other

    def _columns(self, source: Source) -> Array:
        """The column of each of the source's own columns."""
        found = []
        for quantity in source.quantities:
            name, index = split_index(quantity.name)
            if quantity.name in self.layouts:
                name, index = quantity.name, []
            context = f"Sub-model {source.name!r}, {quantity.name!r}"
            positions, layout = self.layouts[name].pick(index, context)
            found.append(self.quantities[name][positions][_alignment(context, quantity, layout)])
        columns = np.concatenate(found)
        places = [(q.variable, p) for q in source.quantities if q.variable for p in q.positions]  # type: ignore[union-attr]
        if len(set(columns)) < len(columns) or len(set(places)) < len(places):
            raise SpecificationError(
                f"Sub-model {source.name!r} shares the same element twice, among "
                f"{[q.name for q in source.quantities]}. Give each element one shared name."
            )
        return columns

    def _common_support(self) -> Support:
        support = Support.of(len(self.column_names))
        first: dict[int, str] = {}
        for name, columns in self.columns.items():
            own = self.sources[name].support
            both = support[columns] & own
            for place, column in enumerate(columns):
                other = first.setdefault(column, name)
                context = f"Sub-models {other!r} and {name!r}: {self.column_names[column]!r}"
                if other != name and own.integer[place] != support.integer[column]:
                    raise SpecificationError(
                        f"{context} is an integer in {name if own.integer[place] else other!r} "
                        "but real in the other. Give it the same type in both. Large real draws "
                        "that were rounded to whole numbers need a continuous prior=."
                    )
                if both.lower[place] >= both.upper[place] + both.integer[place] / 2:
                    raise SpecificationError(
                        f"{context} has disjoint supports, ({support.lower[column]:g}, "
                        f"{support.upper[column]:g}) and ({own.lower[place]:g}, "
                        f"{own.upper[place]:g}). Share it on the same scale in both."
                    )
            support.lower[columns], support.upper[columns] = both.lower, both.upper
            support.integer[columns] = both.integer
        return support

    def links_among(self, columns: Array) -> list[Link]:
        holders: dict[int, list[str]] = {int(column): [] for column in columns}
        for name, own in self.columns.items():
            for column in holders.keys() & set(own.tolist()):
                holders[column].append(name)
        grouped: dict[tuple[str, ...], list[int]] = {}
        for column, names in holders.items():
            grouped.setdefault(tuple(names), []).append(column)
        return [Link(names, tuple(own), self.label(own)) for names, own in grouped.items()]

    def label(self, columns: Sequence[int] | Array) -> str:
        """Some columns in words, by whole quantities where possible."""
        chosen, parts = set(map(int, columns)), []
        for name, own in self.quantities.items():
            inside = [column for column in own if column in chosen]
            parts += [name] if len(inside) == len(own) else [self.column_names[c] for c in inside]
        return ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" if len(parts) > 6 else "")

    def _network(self) -> nx.Graph:
        """A bipartite graph of sub-model names and links."""
        for name, columns in self.quantities.items():
            holders = {
                self.parent_name(m)
                for link in self.links
                if set(link.columns) & set(columns)
                for m in link.submodels
            }
            if len(holders) == 1:
                raise unknown_name(
                    f"Sub-model {holders.pop()!r} is the only one to share",
                    name,
                    [other for other in self.quantities if other != name] or ["another name"],
                )
        network = nx.Graph((name, link) for link in self.links for name in link.submodels)
        # Plates that meet only each other fall into one part for each member, which is no mistake.
        whole = nx.relabel_nodes(network, self._parents)
        if not nx.is_connected(whole):
            groups = [sorted(part & self.members.keys()) for part in nx.connected_components(whole)]
            raise SpecificationError(
                f"The graph is disconnected: the groups {groups} share nothing with each other. "
                "Link them by a shared name, or meld each group by itself."
            )
        return network

    def local(self, name: str, columns: Sequence[int] | Array) -> list[int]:
        """Where the given columns stand among the sub-model's own."""
        places = {int(column): place for place, column in enumerate(self.columns[name])}
        return [places[column] for column in columns]

    def variables_of(self, name: str) -> dict[str, Array]:
        """The columns that come from each of a sub-model's local variables."""
        quantities = self.sources[name].quantities
        found: dict[str, list[int]] = {}
        for quantity, own in zip(quantities, columns_of(quantities), strict=True):
            found.setdefault(quantity.variable or quantity.name, []).extend(self.columns[name][own])
        return {variable: np.array(columns) for variable, columns in found.items()}


def _check_names(sources: Sequence[Source]) -> None:
    if not 2 <= len(sources) <= MAX_SUBMODELS:
        raise SpecificationError(
            f"A meld needs from 2 to {MAX_SUBMODELS} sub-models, and was given {len(sources)}."
        )
    names = [each.name for source in sources for each in (source, *source.members)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise SpecificationError(f"{count} sub-models are named {name!r}. Give each its own name.")


def _is_element(name: str, holders: dict[str, list[tuple[str, Quantity]]]) -> bool:
    array, index = split_index(name)
    return bool(index) and array in holders


def _common_layout(held: list[tuple[str, Quantity]]) -> Layout:
    def labelled(layout: Layout) -> int:
        return sum(layout.labels(axis) is not None for axis in range(len(layout.shape)))

    owner, first = max(held, key=lambda pair: labelled(pair[1].layout))
    for name, quantity in held:
        _alignment(f"Sub-models {owner!r} and {name!r}, {first.name!r}", quantity, first.layout)
    return first.layout


def _alignment(context: str, quantity: Quantity, common: Layout) -> Array:
    """Where each element of the quantity stands in the common layout."""
    own = quantity.layout
    axes = list(range(len(common.shape)))
    if len(own.shape) == len(axes) and set(own.dims) == set(common.dims) and None not in own.dims:
        axes = [common.dims.index(dim) for dim in own.dims] or axes
    positions = np.arange(common.size).reshape(common.shape).transpose(axes)
    if positions.shape != own.shape:
        raise SpecificationError(
            f"{context}: the shapes {common.shape} and {own.shape} differ. Share the same elements "
            "from each, picking them as in 'theta[2]' or with a function."
        )
    for axis, common_axis in enumerate(axes):
        ours, theirs = own.labels(axis), common.labels(common_axis)
        if ours is None or theirs is None:
            continue
        ours, theirs = list(map(str, ours)), list(map(str, theirs))
        if ours == theirs:
            continue
        if sorted(ours) != sorted(theirs) or len(set(ours)) < len(ours):
            raise SpecificationError(
                f"{context}: the labels {theirs[:12]} and {ours[:12]} differ. Use the same "
                "coordinate labels in both, each once."
            )
        positions = positions.take([theirs.index(label) for label in ours], axis)
    return positions.ravel()
