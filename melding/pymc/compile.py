"""PyTensor graphs of one flat vector, as functions of many vectors at once."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.compile.ops import ViewOp
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.traversal import ancestors, applys_between
from pytensor.tensor.basic import Join
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.subtensor import AdvancedSubtensor
from pytensor.tensor.symbolic import FusibleSymbolicOp
from pytensor.tensor.variable import TensorConstant

from melding.arrays import Array
from melding.pymc.program import Program

COMPILING = threading.RLock()  # PyTensor's rewrites share state between threads
CHUNK_VALUES = 500_000
THREADS = min(os.cpu_count() or 1, 4)

# The first two run the C compiler to look for a BLAS, and the last leaves a step with no gradient.
_UNWANTED = ["local_usmm", "BlasOpt", "local_pow_to_nested_squaring"]

# PyTensor has no ufunc for these, and would loop over their elements in Python.
_WITH_UFUNCS: dict[type, Callable[..., Any]] = {
    ps.Softplus: lambda x: pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x))),
    ps.Log1mexp: lambda x: pt.switch(x < -np.log(2), pt.log1p(-pt.exp(x)), pt.log(-pt.expm1(x))),
    ps.Clip: lambda x, lower, upper: pt.minimum(pt.maximum(x, lower), upper),
    ps.Second: lambda like, x: pt.switch(pt.isnan(like), x, x),
}


@node_rewriter([Elemwise])
def _use_ufuncs(_: Any, node: Any) -> list[Any] | None:
    rewritten = _WITH_UFUNCS.get(type(node.op.scalar_op))
    return rewritten and [rewritten(*node.inputs).astype(node.outputs[0].dtype)]


@node_rewriter([FusibleSymbolicOp])
def _inline(_: Any, node: Any) -> list[Any]:
    """Steps such as logsumexp are small graphs, whose own steps do vectorise."""
    return node.op.build_inner_graph(*node.inputs)


NUMPY_MODE = Mode("py", "minimum_compile").register((dfs_rewriter(_use_ufuncs), 90))


@cache
def workers() -> ThreadPoolExecutor:
    """For work that releases the GIL."""
    return ThreadPoolExecutor(THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=workers.cache_clear)  # Threads do not survive a fork.


def stabilised(outputs: Any) -> Any:
    """Rewritten for accuracy, and to give -inf where PyMC would raise on a bad parameter."""
    with COMPILING:
        return _rewritten(
            outputs, ["canonicalize", "stabilize", "local_check_parameter_to_ninf_switch"]
        )


def _rewritten(outputs: Any, include: Sequence[str], last: Any = None) -> Any:
    custom = last and dfs_rewriter(last)
    return rewrite_graph(outputs, include, custom, clone=True, exclude=_UNWANTED)


def as_program(vector: Any, outputs: Sequence[Any]) -> Program:
    with COMPILING:
        inlined = _rewritten(list(outputs), [], _inline)
        return Program([vector], _rewritten(inlined, ["minimum_compile"], _use_ufuncs))


def function(inputs: Sequence[Any], outputs: Any, mode: Any = NUMPY_MODE) -> Any:
    with COMPILING:
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")


def graph_digest(outputs: Sequence[Any]) -> str:
    """Of the operations and the numbers in a graph. It is the same in every process."""
    hasher = hashlib.sha256()
    for variable in ancestors(outputs):
        if variable.owner:
            op = variable.owner.op
            hasher.update(type(getattr(op, "scalar_op", op)).__name__.encode())
        elif isinstance(variable, TensorConstant):
            hasher.update(variable.data.tobytes())
    return hasher.hexdigest()


def flattened(parts: Sequence[Any]) -> Any:
    return pt.concatenate([part.ravel().astype("float64") for part in parts] or [pt.zeros(0)])


def batched(vector: Any, outputs: Sequence[Any]) -> Callable[[Array], list[Array]]:
    """Evaluate the outputs for each row of a matrix.

    NumPy needs no compilation, so it does the work unless some step would loop in Python.
    """
    rows = pt.tensor(shape=(None, vector.type.shape[0]), dtype="float64")
    together = vectorised(vector, rows, outputs)
    compiled: Any = function([vector], outputs, "NUMBA") if together is None else None
    program = None if together is None else as_program(rows, together)
    chunk = max(64, CHUNK_VALUES // max(vector.type.shape[0], 8))

    def evaluate(part: Array) -> list[Array]:
        if program is None:
            return list(map(np.array, zip(*map(compiled.vm.jit_fn, part), strict=True)))
        return [
            np.broadcast_to(value, (len(part), *value.shape[value.ndim - output.ndim :]))
            for value, output in zip(map(np.asarray, program(part)), outputs, strict=True)
        ]

    def run(matrix: Array) -> list[Array]:
        matrix = np.require(matrix, float, ["C", "W"])
        with np.errstate(all="ignore"):
            parts = [evaluate(matrix[at : at + chunk]) for at in range(0, len(matrix), chunk)]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    return run


def vectorised(vector: Any, rows: Any, outputs: Sequence[Any]) -> list[Any] | None:
    """The outputs for all the rows at once, unless some step would loop over them in Python."""
    with COMPILING:
        try:
            together = vectorize_graph(_rewritten(list(outputs), [], _inline), {vector: rows})
        except (NotImplementedError, TypeError, ValueError):
            return None
        for include in ([], ["canonicalize", "specialize"]):
            together = _rewritten(together, include, _unloop)
            if not any(map(loops_in_python, applys_between([rows], together))):
                return together
    return None


@node_rewriter([Blockwise])
def _unloop(_: Any, node: Any) -> list[Any] | None:
    """PyTensor loops over views, lookups, and concatenations in which only some parts vary."""
    if isinstance(node.op.core_op, ViewOp):
        return node.inputs
    if isinstance(node.op.core_op, AdvancedSubtensor) and len(node.inputs) == 2:
        return _looked_up(node.inputs[0], node.inputs[1], node.op.batch_ndim(node))
    if not isinstance(node.op.core_op, Join):
        return None
    leading = node.op.batch_ndim(node)
    batch = [
        next((part.shape[axis] for part in node.inputs if part.type.shape[axis] != 1), 1)
        for axis in range(leading)
    ]
    parts = [pt.broadcast_to(p, (*batch, *tuple(p.shape)[leading:])) for p in node.inputs]
    return [pt.concatenate(parts, node.op.core_op.axis + leading)]


def _looked_up(table: Any, index: Any, leading: int) -> list[Any] | None:
    """From a vector that is the same in every row. One row's bad index must not stop the rest."""
    *batch, size = table.type.shape
    if batch != [1] * leading or not size or (table.dtype, index.dtype) != ("float64", "int64"):
        return None
    inside = (index >= -size) & (index < size)
    return [pt.switch(inside, table.ravel()[index * inside], np.nan)]


def loops_in_python(node: Any) -> bool:
    if isinstance(node.op, Blockwise):
        return node.op.gufunc_spec is None and node.op.batch_ndim(node) > 0
    return isinstance(node.op, HasInnerGraph)
