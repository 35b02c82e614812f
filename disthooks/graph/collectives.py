"""Finds collectives in a graph, and puts new ones there."""

import functools
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, Node

import comms
from comms import compat, ops
from comms.agreement.ledger import circle_of
from comms.codecs import CODECS
from comms.spec import Spec, parse_spec
from disthooks.compat import tracing
from disthooks.graph import values
from disthooks.graph.values import Size, arithmetic, call, value

_c10d = tracing.functional_ops
STOCK_WAIT = _c10d.wait_tensor.default
STOCK: dict[Any, str] = {
    _c10d.all_reduce.default: "all_reduce",
    _c10d.all_gather_into_tensor.default: "all_gather",
    _c10d.reduce_scatter_tensor.default: "reduce_scatter",
    _c10d.all_to_all_single.default: "all_to_all",
}
_aten = torch.ops.aten
_SIZE_QUERIES = (_aten.sym_size.int, _aten.sym_stride.int, _aten.sym_numel.default)
_STARTS = frozenset(ops.START.values())
LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, comms.__file__, os.path.dirname(__file__))
)
ORIGINS = "disthooks_origins"


@dataclass(frozen=True)
class Origin:
    """What one input of a collective stands for."""

    circle: str = ""  # the set of ranks among whose collectives the indices count
    indices: tuple[int, ...] = ()  # the program's own collectives; none if a pass added this one
    names: tuple[str, ...] = ()
    source: str = ""
    changed_by: tuple[str, ...] = ()
    is_gradient: bool = False

    @staticmethod
    def union(origins: Sequence["Origin"]) -> "Origin":
        if len(origins) == 1:
            return origins[0]
        return Origin(
            next((origin.circle for origin in origins if origin.circle), ""),
            tuple(index for origin in origins for index in origin.indices),
            tuple(name for origin in origins for name in origin.names),
            next((origin.source for origin in origins if origin.source), ""),
            tuple(dict.fromkeys(name for origin in origins for name in origin.changed_by)),
            all(origin.is_gradient for origin in origins),
        )


@dataclass(frozen=True, eq=False)
class Collective:
    """A collective and its wait. After `bucket`, it may have several `inputs` and `results`."""

    node: Node
    wait: Node
    _spec: Spec
    _circle: str
    _splits: tuple[Size, ...] = ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        first: Any = self.node.args[0]
        return (first,) if isinstance(first, Node) else tuple(first)

    @property
    def input(self) -> Node:
        first: Any = self.node.args[0]
        return first if isinstance(first, Node) else first[0]

    @property
    def results(self) -> tuple[Node | None, ...]:
        """The node that holds each input's result, or None where nothing reads it."""
        if self.wait.target is STOCK_WAIT:
            return (self.wait,)
        picked = {user.args[1]: user for user in self.wait.users}
        return tuple(picked.get(index) for index in range(len(self.inputs)))

    @property
    def kind(self) -> str:
        """`all_reduce`, `all_gather`, `reduce_scatter` or `all_to_all`."""
        return self._spec.kind

    @property
    def group(self) -> str:
        """The process group's `group_name`."""
        return self._spec.group

    @property
    def op(self) -> str | None:
        """The reduction, like `sum`; None for an all-gather or an all-to-all."""
        return self._spec.op or None

    @property
    def dtype(self) -> torch.dtype:
        return value(self.input).dtype

    @property
    def nbytes(self) -> int | None:
        """The size of the inputs, or None if it is symbolic."""
        return None if self._numels is None else sum(self._numels) * self.dtype.itemsize

    @property
    def source(self) -> str:
        """Where the program has it, like `model.py:88`."""
        return self._origin.source or source_of(self.node)

    @functools.cached_property
    def _numels(self) -> tuple[int, ...] | None:
        numels: Any = tuple(tracing.constant(value(each).numel()) for each in self.inputs)
        return None if None in numels else numels

    @property
    def _wire_bytes(self) -> int | None:
        if self._spec.codec and self._numels is not None:
            return CODECS[self._spec.codec].encoded_bytes(self._numels)
        return self.nbytes

    @property
    def _splits_by_rank(self) -> tuple[Size, ...]:
        """In the order of the global ranks, which a group need not have."""
        if not self._splits:
            return ()
        members = dist.get_process_group_ranks(compat.group_named(self.group))
        order = sorted(range(len(members)), key=members.__getitem__)
        return tuple(self._splits[half + index] for half in (0, len(order)) for index in order)

    @property
    def _origins(self) -> tuple[Origin, ...]:
        return self.node.meta.get(ORIGINS) or (Origin(),) * len(self.inputs)

    @property
    def _origin(self) -> Origin:
        return Origin.union(self._origins)

    def __repr__(self) -> str:
        shapes = (
            values.describe(value(self.input))
            if len(self.inputs) == 1
            else f"of {len(self.inputs)} tensors"
        )
        return " ".join(word for word in (self.kind, self.op, shapes) if word)


def source_of(node: Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)] or frames
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""


def memberships() -> dict[str, list[int]]:
    """The members of each of this rank's groups. Passes leave a group alone if those can change."""
    groups = (item for item in compat.groups().items() if compat.has_fixed_members(item[0]))
    return {name: dist.get_process_group_ranks(group) for group, name in groups}


def find_collectives(graph: Graph, nodes: Sequence[Node] | None = None) -> list[Collective]:
    """In the order in which they start. Any other op that communicates is a fence."""
    groups = {name: (len(ranks), circle_of(ranks)) for name, ranks in memberships().items()}
    starts = (n for n in (graph.nodes if nodes is None else nodes) if n.op == "call_function")
    found = (_recognize(n, groups) for n in starts if n.target in STOCK or n.target in _STARTS)
    return [collective for collective in found if collective]


def _recognize(node: Node, groups: dict[str, tuple[int, str]]) -> Collective | None:
    args: Any = (*node.args, *node.kwargs.values())
    wait = next(iter(node.users), None)
    if wait is None or len(node.users) > 1 or wait.target not in (STOCK_WAIT, ops.WAIT):
        return None
    if node.target in _STARTS:
        spec = parse_spec(args[1])
        if spec.tag or spec.group not in groups:  # A tagged one has its plan already.
            return None
        return Collective(node, wait, spec, groups[spec.group][1], tuple(args[2]))
    kind, group = STOCK[node.target], args[-1]
    if not isinstance(group, str) or group not in groups:
        return None
    size, circle = groups[group]
    splits = (*args[1], *args[2]) if kind == "all_to_all" else ()
    if kind == "all_to_all" and len(splits) != 2 * size:
        return None
    op = args[1] if kind in ("all_reduce", "reduce_scatter") else ""
    spec = Spec(kind, group, size, value(args[0]).device.type, op)
    return Collective(node, wait, spec, circle, splits)


def collapse_waits(graph: Graph) -> None:
    """Leave each collective with one reader, its wait.

    An explicit `wait_tensor` traces as a second wait, and a symbolic size may be read off the
    collective itself.
    """
    for wait in graph.find_nodes(op="call_function", target=STOCK_WAIT):
        if wait.args[0].target is STOCK_WAIT:
            wait.replace_all_uses_with(wait.args[0])
            graph.erase_node(wait)
    for node in [node for node in graph.nodes if node.target in STOCK and len(node.users) > 1]:
        waits = sorted(user for user in node.users if user.target is STOCK_WAIT)
        queries = [user for user in node.users if user.target in _SIZE_QUERIES]
        if waits and len(waits) + len(queries) == len(node.users):
            node.append(waits[0])
            for query in queries:
                query.replace_input_with(node, waits[0])
            for wait in waits[1:]:
                wait.replace_all_uses_with(waits[0])
                graph.erase_node(wait)


def emit(
    inputs: Sequence[Node], spec: Spec, origins: Sequence[Origin], splits: Sequence[Size] = ()
) -> list[Node]:
    """A `comms` collective at the graph's insertion point. Returns its results."""
    graph = inputs[0].graph
    shapes = [_result_shape(values.sizes(each), spec, splits) for each in inputs]
    start = call(graph, ops.START[spec.kind], list(inputs), str(spec), list(splits), [])
    start.meta[ORIGINS] = tuple(origins)
    flat, dims = [size for shape in shapes for size in shape], [len(shape) for shape in shapes]
    wait = call(graph, ops.WAIT, start, flat, dims, value(inputs[0]).dtype, [])
    return [call(graph, operator.getitem, wait, index) for index in range(len(inputs))]


def _result_shape(shape: list[Size], spec: Spec, splits: Sequence[Size]) -> list[Size]:
    if spec.kind == "all_gather":
        return [arithmetic(operator.mul, shape[0] if shape else 1, spec.size), *shape[1:]]
    if spec.kind == "reduce_scatter":
        return [arithmetic(operator.floordiv, shape[0], spec.size), *shape[1:]]
    if spec.kind == "all_to_all":
        add = functools.partial(arithmetic, operator.add)
        return [functools.reduce(add, splits[: spec.size]), *shape[1:]]
    return shape


def erase(collective: Collective) -> None:
    results = [result for result in collective.results if result not in (None, collective.wait)]
    for node in (*results, collective.wait, collective.node):
        collective.node.graph.erase_node(node)


def respecify(collective: Collective, **changes: Any) -> None:
    """Have a `comms` op carry the collective, with these fields of its spec changed."""
    spec = replace(collective._spec, **changes)
    if collective.node.target in _STARTS:
        collective.node.update_arg(1, str(spec))
        return
    with collective.node.graph.inserting_before(collective.node):
        (result,) = emit(collective.inputs, spec, collective._origins, collective._splits)
    collective.wait.prepend(result.all_input_nodes[0])
    collective.wait.prepend(result)
    collective.wait.replace_all_uses_with(result)
    erase(collective)
