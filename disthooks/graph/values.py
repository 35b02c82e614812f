"""Keeps each node's fake value, `meta["val"]`, in step with the graph."""

import operator
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from disthooks.compat import tracing

aten = torch.ops.aten
Size = int | Node
_EVALUATED = "evaluated_for"  # in a node's meta, until the next `refresh`: its arguments then


def value(node: Node) -> Any:
    """The node's fake value, worked out now if a pass has only just made the node."""
    pending = [node]
    while "val" not in node.meta:
        if missing := [each for each in pending[-1].all_input_nodes if "val" not in each.meta]:
            pending.append(missing[0])
        else:
            _evaluate(pending.pop())
    return node.meta["val"]


def _evaluate(node: Node) -> None:
    if node.op == "get_attr":
        node.meta["val"] = operator.attrgetter(str(node.target))(node.graph.owning_module)
        return
    if node.op != "call_function":
        raise TypeError(f"a post-grad graph holds calls of ops, but {node} is a {node.op}")
    arguments: Any = map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    args, kwargs = arguments
    node.meta["val"] = (
        args[0][args[1]]
        if node.target is operator.getitem
        else tracing.evaluate(node, args, kwargs)
    )


def call(graph: Graph, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, with its value."""
    node = graph.call_function(target, args, kwargs)
    value(node)
    return node


def retarget(node: Node, target: Callable[..., Any], *args: Any) -> None:
    """Have the node make another call. What Inductor had noted of the old one goes."""
    node.target, node.args, node.kwargs = target, args, {}
    node.meta = {k: v for k, v in node.meta.items() if k.startswith(("disthooks", "stack_trace"))}
    value(node)
    node.meta[_EVALUATED] = node.args


def is_erased(node: Node) -> bool:
    return bool(node._erased)


def substitute(replacements: dict[Node, Node], spare: Container[Node] = ()) -> None:
    """Replaces nodes in their users' arguments, once for each user: it may have thousands."""
    readers = dict.fromkeys(user for node in replacements for user in node.users)
    for reader in (reader for reader in readers if reader not in spare):
        reader.args = map_arg(reader.args, lambda node: replacements.get(node, node))
        if reader.kwargs:
            reader.kwargs = map_arg(reader.kwargs, lambda node: replacements.get(node, node))


def sizes(node: Node) -> list[Size]:
    """A tensor's shape as arguments: numbers, or new nodes where it is symbolic."""
    known = map(tracing.constant, value(node).shape)
    return [
        call(node.graph, aten.sym_size.int, node, dim) if size is None else size
        for dim, size in enumerate(known)
    ]


def arithmetic(operation: Callable[[Any, Any], Any], left: Size, right: Size) -> Size:
    node = next((each for each in (left, right) if isinstance(each, Node)), None)
    return operation(left, right) if node is None else call(node.graph, operation, left, right)


def describe(fake: Any) -> str:
    """A fake value as text, such as `float32[4, s0]`."""
    if isinstance(fake, torch.Tensor):
        return f"{str(fake.dtype).removeprefix('torch.')}[{', '.join(map(str, fake.shape))}]"
    if isinstance(fake, list | tuple):
        return f"({', '.join(map(describe, fake))})"
    return str(fake) if isinstance(fake, torch.types.py_sym_types) else ""


class State(NamedTuple):
    """A node as it was at some moment. Its arguments are immutable, so this is cheap to take."""

    target: Any
    args: Any
    kwargs: Any
    meta: dict[str, Any]


def states(graph: Graph) -> dict[Node, State]:
    return {
        node: State(node.target, node.args, node.kwargs, dict(node.meta)) for node in graph.nodes
    }


def has_changed(graph: Graph, before: dict[Node, State], note: str) -> bool:
    """Whether any call differs, or the `note` in any node's meta."""
    now = [(n, n.target, n.args, n.kwargs, n.meta.get(note)) for n in graph.nodes]
    return now != [(node, *state[:3], state.meta.get(note)) for node, state in before.items()]


def refresh(graph: Graph, before: dict[Node, State]) -> None:
    """Recompute the values that a pass has outdated. Raises if the graph's results changed type."""
    changed: set[Node] = set()
    for node in graph.nodes:
        old, evaluated = before.get(node), node.meta.pop(_EVALUATED, None)
        if node.op == "output":
            _check_results(node, before)
        elif old is None:
            value(node)
        elif node.op == "call_function":
            if evaluated is not node.args or not changed.isdisjoint(node.all_input_nodes):
                if not _is_outdated(node, old, before, changed):
                    continue
                _evaluate_again(node, old)
            if "val" in old.meta and _layout(value(node)) != _layout(old.meta["val"]):
                changed.add(node)


def _evaluate_again(node: Node, old: State) -> None:
    # Inductor matches these against the op's schema, and dies if the two differ.
    node.meta.pop("eager_input_vals", None)
    if node.target is old.target is aten.view.default:  # Its input may have other strides now.
        node.target = aten.reshape.default
    if not hasattr(node.target, "_inductor_lowering_function"):
        node.meta.pop("val", None)


def _is_outdated(node: Node, old: State, before: dict[Node, State], changed: set[Node]) -> bool:
    if node.target is not old.target:
        return True
    untouched = node.args is old.args and node.kwargs is old.kwargs
    if untouched and changed.isdisjoint(node.all_input_nodes):
        return False
    if node.target is operator.getitem:
        return True
    # Running these again would make new symbols or trace a body, which mere strides are not worth.
    costly = "unbacked_bindings" in node.meta or tracing.is_higher_order(node.target)
    see = describe if costly else _layout
    then = map_arg((old.args, old.kwargs), lambda each: see(before[each].meta.get("val")))
    return str(then) != str(map_arg((node.args, node.kwargs), lambda n: see(n.meta.get("val"))))


def _layout(fake: Any) -> str:
    tensors = [leaf for leaf in tracing.leaves(fake) if isinstance(leaf, torch.Tensor)]
    return f"{describe(fake)}{[(tensor.stride(), tensor.device) for tensor in tensors]}"


def _check_results(output: Node, before: dict[Node, State]) -> None:
    old = next(reversed(before.values())).args
    then, now = tracing.leaves(old), tracing.leaves(output.args)
    if len(then) != len(now):
        raise ValueError(f"the graph had {len(then)} results, and now has {len(now)}")
    for index, (was, new) in enumerate(zip(then, now, strict=True)):
        first = before[was].meta.get("val") if isinstance(was, Node) else None
        second = new.meta.get("val") if isinstance(new, Node) else None
        if differ(first, second):
            raise ValueError(
                f"result {index} was {describe(first)}, and is now {describe(second) or new}"
            )


def differ(fake: Any, other: Any) -> bool:
    """Whether `fake` is a tensor, and `other` is none of its dtype and shape."""
    if not isinstance(fake, torch.Tensor) or fake is other:
        return False
    if not isinstance(other, torch.Tensor) or (fake.dtype, fake.dim()) != (
        other.dtype,
        other.dim(),
    ):
        return True
    return any(map(tracing.sizes_differ, fake.shape, other.shape))
