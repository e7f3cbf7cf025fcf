"""A plated sub-model as one source for each member, each a view of the same fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from melding import convergence
from melding.arrays import Array
from melding.errors import SpecificationError
from melding.quantities import Layout, Quantity, columns_of, consecutive, unknown_name
from melding.sources.base import Draws, Marginal, Source, Variables, regression_shift
from melding.sources.draws import _apparent_support

MAX_MEMBERS = 500


class Plate:
    """Where each member stands in a source's columns and variables."""

    def __init__(self, source: Source, dim: str) -> None:
        self.source, self.dim = source, dim
        self.context = f"Sub-model {source.name!r}, plate={dim!r}"
        dims = [d for quantity in source.quantities for d in quantity.layout.dims if d]
        if dim not in dims:
            opening = f"Sub-model {source.name!r}: no shared quantity has the dimension"
            raise unknown_name(opening, dim, dict.fromkeys(dims or ["a name given in dims="]))
        self.require({quantity.name: quantity.layout for quantity in source.quantities})
        first = source.quantities[0].layout
        axis = first.dims.index(dim)
        self.labels = [str(label) for label in first.labels(axis) or range(first.shape[axis])]
        if len(self) > MAX_MEMBERS or len(set(self.labels)) < len(self):
            raise SpecificationError(
                f"{self.context} has {len(self)} members with {len(set(self.labels))} different "
                f"labels. Give at most {MAX_MEMBERS}, each with a label of its own."
            )
        pairs = zip(source.quantities, columns_of(source.quantities), strict=True)
        self.columns = np.hstack([self.by_member(q.layout, own[None])[0] for q, own in pairs])

    def __len__(self) -> int:
        return len(self.labels)

    def require(self, layouts: dict[str, Layout]) -> None:
        for name, layout in layouts.items():
            if layout.dims.count(self.dim) != 1:
                raise SpecificationError(
                    f"{self.context}: {name!r} belongs to no single member, since it has the "
                    f"dimensions {layout.dims}. Give it {self.dim!r} once, leave it out, or "
                    "remove plate=."
                )

    def by_member(self, layout: Layout, values: Array) -> Array:
        """A variable's draws, shaped (draw, member, element)."""
        values = values.reshape(len(values), *layout.shape)
        values = np.moveaxis(values, 1 + layout.dims.index(self.dim), 1)
        return values.reshape(len(values), len(self), -1)

    def inner(self, layout: Layout) -> Layout:
        """The layout of one member's part of a variable."""
        kept = [axis for axis in range(len(layout.shape)) if layout.dim(axis) != self.dim]
        shape = tuple(layout.shape[axis] for axis in kept)
        return Layout(shape, tuple(map(layout.dim, kept)), layout.coords)

    def halves(self) -> list[Array]:
        """Ways to mark some members, such that any two are parted by one of them."""
        bits = range((len(self) - 1).bit_length())
        return [(np.arange(len(self)) >> bit) % 2 == 1 for bit in bits]

    def dependent(self, how: str) -> SpecificationError:
        return SpecificationError(
            f"{self.context}: the members are not independent, since {how}. Remove plate=."
        )


class IndependentPlate(Plate):
    """A plate whose members have nothing in common. ``example`` is one of the source's states."""

    def __init__(self, source: Source, dim: str, example: Array) -> None:
        super().__init__(source, dim)
        variables = source.own(source.variables(example))
        self.layouts = {name: layout for name, (layout, _) in variables.items()}
        self.require(self.layouts)
        self.types = {name: values.dtype for name, (_, values) in variables.items()}
        for name, kind in self.types.items():
            if kind.kind not in "fiub":
                raise SpecificationError(f"{self.context}: {name!r} is not numeric. Leave it out.")
        sizes = [layout.size // len(self) for layout in self.layouts.values()]
        self.places = dict(zip(self.layouts, consecutive(sizes), strict=True))
        self.width = len(source.support) + len(self) * sum(sizes)
        self.members = [Member(self, number) for number in range(len(self))]
        if source.given is not None:
            for member, draws in zip(self.members, self.split(source.given), strict=True):
                member.given = draws

    def check(self, draws: Draws) -> None:
        """Refuse a fit in which the members depend on each other."""
        raise NotImplementedError

    def split(self, draws: Draws, posterior: bool = True) -> list[Draws]:
        """Each member's part of some draws of all the source's columns."""
        parts = [np.empty((len(draws), len(self), 0))]
        if posterior:
            self.check(draws)
            variables = self.source.variables(draws.state)
            parts += [self.by_member(*variables[name]) for name in self.layouts]
        states, found = np.concatenate(parts, axis=2), []
        for number, columns in enumerate(self.columns):
            shared, ess = draws.shared[:, columns], draws.ess
            if ess < len(draws):
                ess = max(ess, float(convergence.ess(shared[None]).min()))
            state, r_hat = states[:, number], draws.r_hat[columns]
            found.append(replace(draws, shared=shared, state=state, ess=ess, r_hat=r_hat))
        return found


class Member(Source):
    """A state holds the member's own variables end to end, on the user's scale."""

    def __init__(self, plate: IndependentPlate, number: int) -> None:
        self.whole, self.number, self.columns = plate, number, plate.columns[number]
        parent, label = plate.source, plate.labels[number]
        self.parent, self.name, self.plate = parent, f"{parent.name}[{label}]", plate.dim
        self.live, self.has_data = parent.live, parent.has_data
        layouts = [plate.inner(quantity.layout) for quantity in parent.quantities]
        places = consecutive(layout.size for layout in layouts)
        self.quantities = tuple(
            Quantity(f"{quantity.name}[{label}]", layout, parent.support[self.columns[own]])
            for quantity, layout, own in zip(parent.quantities, layouts, places, strict=True)
        )

    def _outer(self, columns: Sequence[int]) -> list[int]:
        return self.columns[list(columns)].tolist()

    def sample(self, draws: int, chains: int, rng: np.random.Generator, caution: int = 0) -> Draws:
        return self.whole.split(self.parent.sample(draws, chains, rng, caution))[self.number]

    def variables(self, states: Array) -> Variables:
        variables = {}
        for name, places in self.whole.places.items():
            layout = self.whole.inner(self.whole.layouts[name])
            values = states[:, places].astype(self.whole.types[name])
            variables[name] = layout, values.reshape(len(states), *layout.shape)
        return variables

    def shifted(self, draws: Draws, index: Array, real: Array, step: Array) -> Variables:
        states = draws.state[index]
        moved = np.isfinite(draws.state).all(axis=0) & (draws.state % 1).any(axis=0)
        scale = _apparent_support(draws.state[:, moved])
        outputs = scale.to_real(draws.state[:, moved])
        states[:, moved] = scale.from_real(
            outputs[index] + regression_shift(real, outputs, index, step)
        )
        return self.variables(states)

    def exact_prior(self, columns: Sequence[int]) -> Marginal | None:
        return self.parent.exact_prior(self._outer(columns))

    def is_flat(self, columns: Sequence[int]) -> bool:
        return self.parent.is_flat(self._outer(columns))

    def given_prior(self) -> Draws | None:
        draws = self.parent.given_prior()
        return draws and replace(draws, shared=draws.shared[:, self.columns])

    def sample_prior(
        self, columns: Sequence[int], size: int, rng: np.random.Generator, states: bool = False
    ) -> Draws:
        return self.parent.sample_prior(self._outer(columns), size, rng)


def stacked(members: Sequence[Member], parts: Sequence[Variables]) -> Variables:
    """The members' own variables as the whole sub-model has them."""
    plate = members[0].whole
    return {
        name: (layout, np.stack([p[name][1] for p in parts], 1 + layout.dims.index(plate.dim)))
        for name, layout in plate.layouts.items()
    }
