"""Turns a call of any function of tensors into nodes that a post-grad graph may hold."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from disthooks.compat import decomposing, private, tracing
from disthooks.graph import order
from disthooks.graph.values import value

Add = Callable[[Any, Any, dict[str, Any]], Node]  # makes one node of a target and its arguments
_NUMBERS = (int, float, *torch.types.py_sym_types)


def nodes_in(args: Any, kwargs: dict[str, Any]) -> list[Node]:
    nodes: list[Node] = []
    map_arg((args, kwargs), nodes.append)
    return nodes


def inline(graph: Graph, add: Add, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Returns what `target` does, with nodes in place of tensors."""
    if any(map(torch.is_tensor, tracing.leaves((args, kwargs)))):
        raise TypeError("call takes nodes and numbers, not real tensors")
    inputs = nodes_in(args, kwargs)
    if tracing.mutates(target):
        raise ValueError(f"a post-grad graph must not mutate at this stage, as {target} would")
    if decomposing.is_final(target) or _is_plain_python(target, inputs):
        return add(target, args, kwargs)

    def function(*fakes: Any) -> Any:
        remaining = iter(fakes)
        given: Any = map_arg((args, kwargs), lambda _: next(remaining))
        return target(*given[0], **given[1])

    # Each is a new object, as tracing would take two uses of one value for a single input.
    fakes = [fake.detach() if torch.is_tensor(fake) else fake for fake in map(value, inputs)]
    try:
        traced = decomposing.decomposed(function, fakes, graph)
    except (GuardOnDataDependentSymNode, private.DataDependentOutputException) as error:
        raise ValueError(
            "a function for call cannot branch on a tensor's values: use torch.where"
        ) from error
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.nodes:
        if node.op == "get_attr" or order.has_effect(node):
            raise ValueError(
                "a function for call must not mutate an argument, communicate or hold a tensor, "
                f"but this one has {node.target}. For a constant, use a number or torch.full"
            )
        if node.op == "call_function":
            given: Any = map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = add(node.target, *given)
    return map_arg(traced.output_node().args[0], copies.__getitem__)


def _is_plain_python(target: Any, inputs: list[Node]) -> bool:
    """Whether it is arithmetic on sizes or picks an op's result. A graph holds those as is."""
    if not inputs or getattr(target, "__module__", None) not in ("_operator", "math"):
        return False
    picks = target is operator.getitem and not torch.is_tensor(value(inputs[0]))
    return picks or all(isinstance(value(each), _NUMBERS) for each in inputs)
