"""A graph as JSON: its nodes and their fake values, with no data and no pickle."""

import builtins
import contextlib
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from disthooks.compat import tracing
from disthooks.graph import order
from disthooks.graph.collectives import OPTIONS
from disthooks.graph.origin import ORIGINS, Origin
from disthooks.graph.text import target_name
from disthooks.graph.values import State

_NAMED = (torch.dtype, torch.memory_format, torch.layout)
_MODULES = {"operator": operator, "math": math, "torch": torch, "builtins": builtins}
_SAFE_BUILTINS = ("max", "min", "round", "abs")
# Dumps of format 1 may name these ops, which no longer exist. Each passed its first argument on.
_REMOVED_OPS = ("comms.add_accumulated.default", "comms.gradient_of.default")


def to_json(states: dict[Node, State]) -> list[dict[str, Any]]:
    return [
        {
            "name": node.name,
            "op": node.op,
            "target": target_name(state.target),
            "args": _encode(state.args),
            "kwargs": {key: _encode(value) for key, value in state.kwargs.items()},
            "val": _encode(state.meta.get("val")),
            "effect": order.has_effect(node),
            "stack_trace": state.meta.get("stack_trace"),
            "origins": [_origin_to_json(origin) for origin in state.meta.get(ORIGINS, ())],
            "options": state.meta.get(OPTIONS),
        }
        for node, state in states.items()
    ]


def _origin_to_json(origin: Origin) -> dict[str, Any]:
    data = dataclasses.asdict(origin)
    return {"circle": data.pop("rank_set"), **data}  # Dumps spell it so.


def _origin_from_json(data: dict[str, Any]) -> Origin:
    fields: Any = {
        key: tuple(item) if isinstance(item, list) else item for key, item in data.items()
    }
    return Origin(rank_set=fields.pop("circle"), **fields)


def _encode(item: Any) -> Any:
    if item is None or isinstance(item, bool | int | str):
        return item
    if isinstance(item, float):
        return {"float": repr(item)}
    if isinstance(item, Node):
        return {"node": item.name}
    if isinstance(item, list):
        return [_encode(each) for each in item]
    if isinstance(item, tuple):
        return {"tuple": [_encode(each) for each in item]}
    if isinstance(item, torch.SymInt):
        return _encode_expression(item.node.expr)
    if isinstance(item, torch.Tensor) and item.layout == torch.strided:
        return {"tensor": _encode([list(item.shape), list(item.stride()), item.dtype, item.device])}
    if isinstance(item, _NAMED):
        return {"torch": str(item).removeprefix("torch.")}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if tracing.is_op(item):
        return {"op": target_name(item)}
    return {"opaque": type(item).__name__}


def _encode_expression(expression: Any) -> Any:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Add or expression.is_Mul:
        terms = [_encode_expression(term) for term in expression.args]
        return {"sum" if expression.is_Add else "product": terms}
    return {"symbol": str(expression)}  # Anything else stands as a size of its own.


def can_run(nodes: list[dict[str, Any]]) -> bool:
    """Whether `from_json` would give a graph with no stand-ins."""
    calls = [node for node in nodes if node["op"] == "call_function"]
    known = all(map(_resolve, {node["target"] for node in calls}))
    return known and "'opaque'" not in str([(node["args"], node["kwargs"]) for node in calls])


def from_json(nodes: list[dict[str, Any]]) -> GraphModule:
    """An op that this process lacks becomes a stand-in, which passes can move but not run."""
    module, decoder = GraphModule(torch.nn.Module(), Graph()), _Decoder()
    graph = module.graph
    for data in map(_migrated, nodes):
        target: Any = data["target"]
        if data["op"] == "call_function":
            target = _resolve(target) or _stand_in(target, data["effect"])
        elif data["op"] == "get_attr":
            setattr(module, target := data["name"], torch.empty(0))
        kwargs = {key: decoder.decode(value) for key, value in data["kwargs"].items()}
        node = graph.create_node(
            data["op"], target, decoder.decode(data["args"]), kwargs, data["name"]
        )
        node.meta.update(val=decoder.decode(data["val"]), stack_trace=data["stack_trace"])
        if data["origins"]:
            node.meta[ORIGINS] = tuple(map(_origin_from_json, data["origins"]))
        if data.get("options"):
            node.meta[OPTIONS] = data["options"]
        decoder.nodes[data["name"]] = node
    return module


def _migrated(node: dict[str, Any]) -> dict[str, Any]:
    if node["target"] not in _REMOVED_OPS:
        return node
    return node | {"target": "aten.clone.default", "args": {"tuple": node["args"]["tuple"][:1]}}


class _Decoder:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._mode = tracing.new_fake_mode()
        self._symbols: dict[str, torch.SymInt] = {}

    def decode(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self.decode(each) for each in data]
        if not isinstance(data, dict):
            return data
        ((kind, content),) = data.items()
        if kind == "symbol" and content not in self._symbols:
            self._symbols[content] = tracing.new_symbol(self._mode)
        decoders: dict[str, Callable[[Any], Any]] = {
            "float": float,
            "node": self.nodes.__getitem__,
            "tuple": tuple,
            "symbol": self._symbols.__getitem__,
            "sum": sum,
            "product": math.prod,
            "tensor": self._tensor,
            "torch": lambda name: getattr(torch, name),
            "device": torch.device,
            "op": lambda name: _resolve(name) or name,
            "opaque": str,
        }
        return decoders[kind](self.decode(content))

    def _tensor(self, parts: list[Any]) -> torch.Tensor:
        shape, stride, dtype, device = parts
        with self._mode:
            return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _resolve(name: str) -> Any:
    owner, _, rest = name.partition(".")
    if owner in _MODULES:
        known = owner in ("operator", "math") or rest.startswith("sym_") or rest in _SAFE_BUILTINS
        return getattr(_MODULES[owner], rest, None) if known else None
    with contextlib.suppress(AttributeError, RuntimeError):
        if owner != "higher_order":  # Their bodies are not saved.
            return operator.attrgetter(name)(torch.ops)
    return None


def _stand_in(name: str, has_effect: bool) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{name} is not available here, so its inputs cannot change type")

    stand_in.__module__, _, stand_in.__name__ = name.partition(".")
    return torch.fx.node.has_side_effect(stand_in) if has_effect else stand_in
