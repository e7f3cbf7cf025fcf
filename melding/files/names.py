"""Gather column names, in each tool's spelling, into arrays."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from ..errors import SpecificationError

_BRACKETS = re.compile(r"([^\[]+?)\s*\[(.+)\]")  # Z[2,3], theta[Choate]
_MADE_NAME = re.compile(r"(.+?)\.([0-9]+(?:\.\.?[0-9]+)*)\.")  # Z.2.3., from R's make.names
_UNDERSCORES = re.compile(r"(.+?)__([0-9]+(?:_[0-9]+)*)")  # Z__1_2, from PyMC3
_DOTS = re.compile(r"(.+?)\.([0-9]+(?:\.[0-9]+)*)")  # Z.2.3
_STAN_INDEX = re.compile(r"\.([0-9]+)(?=[.:]|$)")
_POSITION = re.compile(r"[0-9]{1,15}")

type Index = tuple[str, ...]


@dataclass(frozen=True)
class Variable:
    """Where each column sits in an array. Positions count from 0; some may be absent."""

    name: str
    axes: list[range | list[str]]
    columns: dict[tuple[int, ...], int]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))


def gather_arrays(source: str, columns: Mapping[str, int], dots: bool | None) -> list[Variable]:
    """Group columns by variable.

    ``dots`` says whether ``b.1`` is an element, as in Stan, or a name, as in BUGS. Given None,
    such columns are elements only if they make up a whole array.
    """
    parsed = {name: _parse(name) for name in columns}
    if dots:
        parsed |= {name: _parse_stan(name) for name, (_, index) in parsed.items() if not index}
    elif dots is None and not any(index for _, index in parsed.values()):
        parsed |= _whole_dotted_arrays(columns)

    groups: dict[str, dict[Index, int]] = defaultdict(dict)
    for name, (base, index) in parsed.items():
        elements = groups[base.replace("/", "_")]  # a DataTree reads / as a path
        if index in elements:
            raise _clash(source, base)
        elements[index] = columns[name]
    # Python counts from 0, and then does so throughout the file.
    zero_based = any(
        any(int(i) == 0 for index in group for i in index)
        for group in groups.values()
        if _is_positional(group)
    )
    return [_place(source, name, group, 0 if zero_based else 1) for name, group in groups.items()]


def _parse(name: str) -> tuple[str, Index]:
    if match := _BRACKETS.fullmatch(name):
        return match[1], tuple(part.strip() for part in re.split(r",|\]\[", match[2]))
    if match := _MADE_NAME.fullmatch(name) or _UNDERSCORES.fullmatch(name):
        return match[1], tuple(re.split(r"[._]+", match[2]))
    return name, ()


def _parse_stan(name: str) -> tuple[str, Index]:
    """Slots of tuples and parts of complex numbers stay in the name: t.1:2.3 is t:2 at (1, 3)."""
    index = tuple(_STAN_INDEX.findall(name))
    base = _STAN_INDEX.sub("", name)
    return (base, index) if base and "0" not in index else (name, ())


def _whole_dotted_arrays(columns: Mapping[str, int]) -> dict[str, tuple[str, Index]]:
    groups: dict[str, dict[str, Index]] = defaultdict(dict)
    for name in columns:
        if match := _DOTS.fullmatch(name):
            groups[match[1]][name] = tuple(match[2].split("."))
    parsed: dict[str, tuple[str, Index]] = {}
    for base, group in groups.items():
        if base in columns or len(group) < 2 or len(set(map(len, group.values()))) > 1:
            continue
        axes = [set(axis) for axis in zip(*group.values(), strict=True)]
        if prod(map(len, axes)) == len(group) and all(map(_counts_from_one, axes)):
            parsed |= {name: (base, index) for name, index in group.items()}
    return parsed


def _counts_from_one(labels: set[str]) -> bool:
    return labels == {str(i + 1) for i in range(len(labels))}


def _is_positional(elements: Mapping[Index, int]) -> bool:
    return all(_POSITION.fullmatch(i) for index in elements for i in index)


def _place(source: str, name: str, elements: dict[Index, int], origin: int) -> Variable:
    positional = _is_positional(elements)
    if len(set(map(len, elements))) > 1:
        if positional or () in elements:
            raise _clash(source, name)
        # Some labels hold commas of their own.
        elements = {(", ".join(index),): column for index, column in elements.items()}
    axes: list[range | list[str]] = []
    lookups = []
    for axis in zip(*elements, strict=True):
        labels = list(dict.fromkeys(axis))
        # Beside a labelled axis, numbers such as brms's r_subject[308,Intercept] are labels too.
        if positional or _counts_from_one(set(labels)):
            lookup = {label: int(label) - (origin if positional else 1) for label in labels}
            axes.append(range(max(lookup.values()) + 1))
        else:
            lookup = {label: position for position, label in enumerate(labels)}
            axes.append(labels)
        lookups.append(lookup)
    columns = {
        tuple(lookup[i] for lookup, i in zip(lookups, index, strict=True)): column
        for index, column in elements.items()
    }
    if len(columns) < len(elements):
        raise _clash(source, name)
    return Variable(name, axes, columns)


def _clash(source: str, name: str) -> SpecificationError:
    return SpecificationError(
        f"{source}: the columns of {name!r} do not form one array: an element appears twice, or "
        "they differ in their number of indices. Rename or remove the odd columns."
    )
