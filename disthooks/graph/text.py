"""Prints a graph one node to a line, so that a diff of two shows just what changed."""

from typing import Any

import torch
from torch.fx import Graph, Node

from comms.dispatch import ops
from disthooks.graph.collectives import source_of
from disthooks.graph.values import describe


def target_name(target: Any) -> str:
    if isinstance(target, str):
        return target
    if namespace := getattr(target, "namespace", None):
        return f"{namespace}.{target.__name__}"
    module = (getattr(target, "__module__", None) or "").lstrip("_")
    return f"{module}.{getattr(target, '__name__', type(target).__name__)}"


def graph_text(graph: Graph) -> str:
    return "".join(f"{_line(node)}\n" for node in graph.nodes)


def _line(node: Node) -> str:
    if node.op == "output":
        return f"return {_argument(node.args[0])}"
    fake = node.meta.get("val")
    typed = f"{node.name}: {describe(fake)}" if describe(fake) else node.name
    if isinstance(fake, torch.Tensor) and fake.device.type != "cpu":
        typed += f" on {fake.device.type}"
    if node.op == "placeholder":
        return f"input {typed}"
    args = ("<plan>", *node.args[1:]) if node.target is ops.CHECK else node.args
    arguments = [*map(_argument, args), *(f"{k}={_argument(v)}" for k, v in node.kwargs.items())]
    source = source_of(node)
    call = f"{target_name(node.target).removesuffix('.default')}({', '.join(arguments)})"
    return f"{typed} = {call}{source and '  # ' + source}"


def _argument(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_argument, argument))}]"
    return argument.name if isinstance(argument, Node) else repr(argument)
