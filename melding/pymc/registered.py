"""What PyMC knows of a custom distribution, carried to another process.

PyMC registers the log density and the rest against the distribution's class. A pickle of a class
that cannot be imported holds the class, but not those entries.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import _icdf, _logcdf, _logprob
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors

type Entries = list[tuple[int, type, Any]]

_REGISTERS: list[Any] = [
    _logprob,
    _logcdf,
    _icdf,
    _support_point,
    _change_dist_size,
    _default_transform,
]


def entries_for(variables: Iterable[Any]) -> Entries:
    kinds = dict.fromkeys(kind for op in _operations(variables) for kind in type(op).__mro__)
    return [
        (number, kind, register.registry[kind])
        for kind in kinds
        for number, register in enumerate(_REGISTERS)
        if kind in register.registry and not _is_importable(kind)
    ]


def restore(entries: Entries) -> None:
    for number, kind, function in entries:
        if kind not in _REGISTERS[number].registry:
            _REGISTERS[number].register(kind, function)


def _operations(variables: Iterable[Any]) -> Iterator[Any]:
    for op in (variable.owner.op for variable in ancestors(variables) if variable.owner):
        yield op
        if isinstance(op, HasInnerGraph):
            yield from _operations(op.inner_outputs)


def _is_importable(kind: type) -> bool:
    module = None if kind.__module__ == "__main__" else sys.modules.get(kind.__module__)
    return getattr(module, kind.__qualname__, None) is kind
