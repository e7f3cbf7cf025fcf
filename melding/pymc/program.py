"""A PyTensor graph as a list of NumPy calls.

PyTensor's own Python backend checks every step's shapes and types at each call, which costs ten
times what the arithmetic of a small model does. It also cannot be shared between threads.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import Constant
from pytensor.graph.traversal import toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.utils import import_func_from_string


class Program:
    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.nodes = list(toposort(outputs, inputs))
        used = [variable for node in self.nodes for variable in (*node.inputs, *node.outputs)]
        slots = {v: slot for slot, v in enumerate(dict.fromkeys([*inputs, *used, *outputs]))}
        self._constants = list(map(_fixed_value, slots))
        self._outputs = [slots[variable] for variable in outputs]
        last_use = {v: node for node in self.nodes for v in node.inputs if v not in outputs}
        self._steps = [
            (
                _as_function(node),
                [slots[v] for v in node.inputs],
                [slots[v] for v in node.outputs],
                [slots[v] for v in node.inputs if last_use.get(v) is node],
            )
            for node in self.nodes
        ]

    def __call__(self, *inputs: Any, sizes: list[int] | None = None) -> list[Any]:
        """``sizes``, if given, collects the size of each step's result."""
        values = [*inputs, *self._constants[len(inputs) :]]
        for function, arguments, results, spent in self._steps:
            result = function(*[values[slot] for slot in arguments])
            if len(results) == 1:
                values[results[0]] = result
            else:
                for slot, value in zip(results, result, strict=True):
                    values[slot] = value
            if sizes is not None:
                sizes.append(np.size(values[results[0]]))
            # Freed memory is reused while it is still in the processor's cache.
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._outputs]


def _fixed_value(variable: Any) -> Any:
    if isinstance(variable, SharedVariable):
        return variable.get_value()
    return variable.data if isinstance(variable, Constant) else None


def _as_function(node: Any) -> Callable[..., Any]:
    op, dtypes = node.op, [getattr(variable, "dtype", None) for variable in node.inputs]
    if isinstance(op, Elemwise) and (spec := getattr(op.scalar_op, "nfunc_spec", None)):
        function = import_func_from_string(spec[0])
        if spec[1] != len(dtypes) and set(dtypes) == {"float64"}:
            return lambda *terms: reduce(function, terms)
        # NumPy and PyTensor differ over the types of other results.
        dtype = node.outputs[0].dtype
        if spec[1] == len(dtypes) and (dtype == "bool" or (dtype == "float64" and dtype in dtypes)):
            return function
    if isinstance(op, Sum) and dtypes == ["float64"]:
        return partial(np.add.reduce, axis=op.axis)
    if isinstance(op, DimShuffle) and list(op.shuffle) == list(range(op.input_ndim)):
        index = tuple(None if axis == "x" else slice(None) for axis in op.new_order)
        return lambda value: np.asarray(value)[index]
    op.prepare_node(node, None, None, "py")

    def perform(*inputs: Any) -> Any:
        storage: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(inputs), storage)
        return storage[0][0] if len(storage) == 1 else [cell[0] for cell in storage]

    return perform
