"""Many forward draws from a prior at once, straight from NumPy's generators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import FunctionGraph, clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from melding.arrays import Array
from melding.pymc.compile import batched, flattened
from melding.pymc.snapshot import Snapshot


class NotForward(Exception):
    """The prior has a part that can only be sampled by MCMC."""


class Forward:
    """Draws of some free variables. Their ancestors must be among them."""

    def __init__(self, snapshot: Snapshot, variables: Sequence[Any]) -> None:
        self.snapshot = snapshot
        self.steps = [_Step(snapshot, rv) for rv in variables]

    def values(self, count: int, rng: np.random.Generator) -> Array:
        """Rows of values, with the other variables at their initial ones."""
        values = np.tile(self.snapshot.initial_values, (count, 1))
        for step in self.steps:
            step.fill(values, rng)
        return values


class _Step:
    """One free variable, as elementary random draws and the arithmetic between them."""

    def __init__(self, snapshot: Snapshot, rv: Any) -> None:
        places = snapshot.value_places[rv]
        self.columns = slice(places[0], places[-1] + 1) if len(places) else slice(0)
        node = rv.owner.clone()
        self.output = _inlined(snapshot.of_values([node.outputs[rv.index]])[0])
        self.input = snapshot.values
        self.program: tuple[list[Any], Any] | None = None

    def fill(self, values: Array, rng: np.random.Generator) -> None:
        if self.program is None:
            self.program = self._compile(values[:2], np.random.default_rng(0))
        draws, result = self.program
        rows = values
        for op, parameters in draws:
            drawn = _draw(op, parameters(rows), rng).reshape(len(values), -1)
            rows = drawn if result is None else np.hstack([rows, drawn])
        values[:, self.columns] = rows if result is None else result(rows)[0]

    def _compile(self, rows: Array, rng: np.random.Generator) -> tuple[list[Any], Any]:
        """Each draw is appended to the input vector, once a trial has shown its shape."""
        vector, output, draws = self.input, self.output, []
        while (node := _first_random(output)) is not None:
            op, size = node.op, node.op.size_param(node)
            sizes = [size] if hasattr(size.type, "dtype") else [pt.zeros(0, int)]
            parameters = batched(vector, [*sizes, *op.dist_params(node)])
            drawn = _draw(op, parameters(rows), rng)
            draws.append((op, parameters))
            if node.default_output() is output and len(draws) == 1:
                return draws, None
            known = rows.shape[1]
            rows = np.hstack([rows, drawn.reshape(len(rows), -1)])
            longer, random = pt.tensor(shape=rows.shape[1:], dtype="float64"), node.default_output()
            piece = longer[known:].reshape(drawn.shape[1:]).astype(random.dtype)
            output = clone_replace(
                output, {random: piece, node.outputs[0]: node.inputs[0], vector: longer[:known]}
            )
            vector = longer
        return draws, batched(vector, [flattened([output])])


def _inlined(output: Any) -> Any:
    graph = FunctionGraph(outputs=[output], copy_inputs=False)
    while nested := [n for n in graph.toposort() if isinstance(n.op, SymbolicRandomVariable)]:
        node = nested[0]
        graph.replace_all(
            list(zip(node.outputs, inline_ofg_node(node), strict=True)), import_missing=True
        )
    for node in graph.apply_nodes:
        uses_rng = any(isinstance(variable.type, RandomType) for variable in node.inputs)
        if uses_rng and not isinstance(node.op, RandomVariable):
            raise NotForward
    return graph.outputs[0]


def _first_random(output: Any) -> Any:
    """A random node whose parameters are not random."""

    def random_nodes(expressions: Sequence[Any]) -> list[Any]:
        tensors = [e for e in expressions if not isinstance(e.type, RandomType)]
        found = (variable.owner for variable in ancestors(tensors))
        return [node for node in found if node and isinstance(node.op, RandomVariable)]

    return next((node for node in random_nodes([output]) if not random_nodes(node.inputs)), None)


def _draw(op: Any, arguments: list[Array], rng: np.random.Generator) -> Array:
    size, *parameters = arguments
    batch = [
        p.shape[1 : p.ndim - core] for p, core in zip(parameters, op.ndims_params, strict=True)
    ]
    shape = tuple(size[0]) or np.broadcast_shapes(*batch)
    aligned = []
    for parameter, own in zip(parameters, batch, strict=True):
        fixed = (parameter == parameter[0]).all()
        padded = np.expand_dims(parameter, tuple(range(1, 1 + len(shape) - len(own))))
        aligned.append(padded[:1] if fixed else padded)
    try:
        drawn = np.asarray(op.rng_fn(rng, *aligned, (len(size), *shape)))
    except Exception as error:
        # Flat priors, densities with no sampler, and samplers that take one draw at a time.
        raise NotForward from error
    if drawn.shape[: 1 + len(shape)] != (len(size), *shape):
        raise NotForward
    return drawn
