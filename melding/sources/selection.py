"""Reading shared quantities off named NumPy variables."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import Layout, Local, Quantity, locate
from melding.sources.base import Variables
from melding.support import Support


@dataclass
class _OneDraw(Mapping[str, Any]):
    variables: Variables
    row: int

    def __getitem__(self, name: str) -> Any:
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
    quantities, columns = [], []
    for name, local in shared.items():
        variable, positions = None, None
        if callable(local):
            values = _apply(submodel, name, local, variables, count)
            layout = Layout(values.shape[1:])
        else:
            variable, positions, layout = locate(submodel, local, layouts)
            values = variables[variable][1].reshape(count, -1)[:, positions]
        if values.dtype.kind not in "fiub":
            raise SpecificationError(
                f"Sub-model {submodel!r}: {name!r} holds {values.dtype} values. Share real numbers."
            )
        support = Support.of(layout.size, integer=values.dtype.kind != "f")
        quantities.append(Quantity(name, layout, support, variable, positions))
        columns.append(values.reshape(count, -1).astype(float))
    return quantities, np.hstack(columns)


def _apply(submodel: str, name: str, function: Any, variables: Variables, count: int) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.array([function(_OneDraw(variables, row)) for row in range(count)])
    except Exception as error:
        raise SpecificationError(
            f"Sub-model {submodel!r}: the function for {name!r} failed with {error!r}. It is given "
            f"one draw at a time, as a mapping with the keys {list(variables)[:12]}."
        ) from error
