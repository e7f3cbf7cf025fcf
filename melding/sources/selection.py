"""Reading shared quantities off named NumPy variables."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import Layout, Local, Quantity, check_size, locate
from melding.sources.base import Variables
from melding.support import Support


@dataclass
class _OneDraw(Mapping[str, Any]):
    variables: Variables
    row: int
    read: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        # A copy, since the user's function may write to it.
        return self.variables[name][1][self.row].copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.variables)

    def __len__(self) -> int:
        return len(self.variables)


def select(
    submodel: str, shared: Mapping[str, Local], variables: Variables
) -> tuple[list[Quantity], Array]:
    """The quantities, as yet unbounded, and their values shaped (draw, column)."""
    layouts = {name: layout for name, (layout, _) in variables.items()}
    count = len(next(iter(variables.values()))[1])
    quantities: list[Quantity] = []
    columns = []
    for name, local in shared.items():
        variable, positions = None, None
        context, taken = f"Sub-model {submodel!r} shares", sum(q.layout.size for q in quantities)
        if callable(local):
            check_size(context, taken + _apply(submodel, name, local, variables, 1).size, count)
            values = _apply(submodel, name, local, variables, count)
            layout = _layout_of(local, variables, values.shape[1:])
        else:
            variable, positions, layout = locate(submodel, local, layouts)
            check_size(context, taken + layout.size, count)
            values = variables[variable][1].reshape(count, -1)[:, positions]
        if values.dtype.kind not in "fiub":
            raise SpecificationError(
                f"Sub-model {submodel!r}: {name!r} holds {values.dtype} values. Share real numbers."
            )
        support = Support.of(layout.size, integer=values.dtype.kind != "f")
        quantities.append(Quantity(name, layout, support, variable, positions))
        columns.append(values.reshape(count, -1).astype(float))
    return quantities, np.hstack(columns)


def inputs_of(local: Local, quantity: Quantity, variables: Variables) -> set[str]:
    """The local variables that a quantity is made from, up to the first that is missing."""
    if not callable(local):
        return {str(quantity.variable)}
    return _read_by(local, variables)


def _read_by(function: Any, variables: Variables) -> set[str]:
    draw = _OneDraw(variables, 0)
    with suppress(Exception), np.errstate(all="ignore"):
        function(draw)
    return draw.read


def _layout_of(function: Any, variables: Variables, shape: tuple[int, ...]) -> Layout:
    """A function that works element by element keeps its input's labels."""
    for name in sorted(_read_by(function, variables)):
        layout, values = variables[name]
        if layout.shape != shape or not any(map(layout.labels, range(len(shape)))):
            continue
        flat = values.reshape(len(values), -1)
        others = flat[np.argmax(flat != flat[0], axis=0), np.arange(layout.size)]
        # Any two elements fall on different sides of one of these halvings.
        bits = np.arange(layout.size) >> np.arange(layout.size.bit_length())[:, None] & 1
        halves, moved = np.vstack([bits == 0, bits == 1]), []
        with np.errstate(all="ignore"):
            before = np.ravel(function(_OneDraw(variables, 0)))
            for half in halves:
                nudged = np.where(half, others, flat[0]).reshape(1, *shape)
                after = function(_OneDraw(variables | {name: (layout, nudged)}, 0))
                moved.append(np.ravel(after) != before)
        if np.any(moved) and not np.any(moved & ~halves):
            return layout
    return Layout(shape)


def _apply(submodel: str, name: str, function: Any, variables: Variables, count: int) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.array([function(_OneDraw(variables, row)) for row in range(count)])
    except Exception as error:
        raise SpecificationError(
            f"Sub-model {submodel!r}: the function for {name!r} failed with {error!r}. It is given "
            f"one draw at a time, as a mapping with the keys {list(variables)[:12]}."
        ) from error
