"""Stores a graph as it was before passes joined or cut its collectives, for ranks that differ.

The compiled graph holds that copy as text, so it can fall back even when it comes from the cache.
"""

import base64
import json
import operator
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from disthooks.compat import tracing
from disthooks.graph import serialize
from disthooks.graph.values import State

_MOST_CONSTANT_VALUES = 1 << 16


def to_text(states: dict[Node, State]) -> str | None:
    """The graph as text, or None if it has what text cannot hold, like a `cond`'s branches."""
    constants = {}
    for node in (node for node in states if node.op == "get_attr"):
        constant = operator.attrgetter(str(node.target))(node.graph.owning_module)
        plain = type(constant) is Tensor and not constant.is_complex()
        if not plain or constant.numel() > _MOST_CONSTANT_VALUES:
            return None
        constants[node.name] = tracing.real_values(constant)
    nodes = [{**node, "stack_trace": None} for node in serialize.to_json(states)]
    if not serialize.can_run(nodes):
        return None
    return base64.b64encode(zlib.compress(json.dumps([nodes, constants]).encode())).decode()


def from_text(text: str) -> GraphModule:
    nodes, constants = json.loads(zlib.decompress(base64.b64decode(text)))
    module = serialize.from_json(nodes)
    for node in module.graph.find_nodes(op="get_attr"):
        fake = node.meta["val"]
        constant = torch.tensor(constants[node.name], dtype=fake.dtype, device=fake.device)
        setattr(module, node.name, constant.reshape(fake.shape))
    return module


def laid_out(results: Sequence[Any], layouts: Sequence[dict[str, list[int]]]) -> list[Any]:
    """Gives the results the original graph's strides, which its backward graph expects."""
    return [_laid_out(*pair) for pair in zip(results, layouts or [{}] * len(results), strict=True)]


def _laid_out(result: Any, layout: dict[str, list[int]]) -> Any:
    if not isinstance(result, Tensor) or not layout:
        return result
    like: Any = {"dtype": result.dtype, "device": result.device}
    if "order" in layout:
        strides = [result.stride(dim) for dim in layout["order"] if result.size(dim) > 1]
        if strides == sorted(strides, reverse=True) or 0 in strides:
            return result
        return torch.empty_permuted(result.shape, layout["order"], **like).copy_(result)
    pairs = zip(result.stride(), layout["strides"], result.shape, strict=True)
    if all(mine == wanted or size < 2 for mine, wanted, size in pairs):
        return result
    copy = torch.empty_strided(result.shape, layout["strides"], **like)
    once = tuple(slice(None if stride else 1) for stride in layout["strides"])
    copy[once] = result[once]
    return copy
