"""Gives symbolic sizes their nodes, and takes the nodes away from sizes that became constant."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from disthooks.compat import tracing
from disthooks.graph import values
from disthooks.graph.values import Size

aten = torch.ops.aten
_OPERATORS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


class SizeNodes:
    """Computes a size from the earliest nodes that have its symbols.

    Reading it off a tensor would make its readers wait for that tensor, and keep the tensor alive.
    """

    def __init__(self, graph: Graph, add: Callable[[Any, Any, dict[str, Any]], Node]) -> None:
        self._graph, self._add = graph, add
        self._nodes: dict[Any, Node] = {}  # by expression

    def of(self, size: int | torch.SymInt) -> Size:
        return size if isinstance(size, int) else self._build(size.node.expr)

    def _build(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._nodes or values.is_erased(self._nodes[expression]):
            self._nodes[expression] = self._computed(expression) or self._read(expression)
        return self._nodes[expression]

    def _computed(self, expression: Any) -> Node | None:
        if not (operation := _OPERATORS.get(type(expression).__name__)):
            return None
        try:
            terms = list(map(self._build, expression.args))
        except ValueError:  # A backward graph may be given a product, and not its factors.
            return None
        node: Any = functools.reduce(lambda *pair: self._add(operation, pair, {}), terms)
        return node

    def _read(self, expression: Any) -> Node:
        def matches(size: object) -> bool:
            return isinstance(size, torch.SymInt) and size.node.expr == expression

        for node in self._graph.nodes:
            if matches(fake := node.meta.get("val")):
                return node
            for dim, size in enumerate(fake.shape if isinstance(fake, torch.Tensor) else ()):
                if matches(size):
                    return self._add(aten.sym_size.int, (node, dim), {})
        raise ValueError(f"no node of this graph has the size {expression}")


def fold_constants(graph: Graph) -> None:
    """Replaces arithmetic on sizes that a guard has fixed by numbers. Inductor cannot lower it."""
    for node in graph.nodes:
        size = node.meta.get("val")
        if node.op != "call_function" or not isinstance(size, int | torch.SymInt):
            continue
        is_arithmetic = node.target is aten.sym_size.int or not tracing.is_op(node.target)
        if not is_arithmetic or "unbacked_bindings" in node.meta:
            continue
        if (number := tracing.constant(size)) is not None and not _has_unknown_input(node):
            _inline_number(node, number)


def _has_unknown_input(node: Node) -> bool:
    return any(tracing.has_unbacked_symbols(each.meta.get("val")) for each in node.all_input_nodes)


def _inline_number(node: Node, number: int) -> None:
    for user in [user for user in node.users if user.op != "output"]:
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda each: number if each is node else each
        )
    if not node.users:
        node.graph.erase_node(node)
