"""Finds the collectives in a graph."""

import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, Node

import comms
from comms import compat
from comms.codecs import CODECS, payload_bytes
from comms.dispatch import ops
from comms.job import state
from comms.spec import Spec, parse_spec
from comms.text import warn_once
from disthooks.compat import tracing
from disthooks.graph import values
from disthooks.graph.groups import (  # noqa: F401
    Groups,
    group_aliases,
    group_called,
    known_groups,
    memberships,
)
from disthooks.graph.origin import GRADIENT, WEIGHT, Origin, inputs_of, origins_of
from disthooks.graph.values import Size, value

_c10d = tracing.functional_ops
STOCK_WAIT = _c10d.wait_tensor.default
# The ops that start a collective, with its kind: PyTorch's own, and ours.
STOCK: dict[Any, str] = {
    _c10d.all_reduce.default: "all_reduce",
    _c10d.all_gather_into_tensor.default: "all_gather",
    _c10d.reduce_scatter_tensor.default: "reduce_scatter",
    _c10d.all_to_all_single.default: "all_to_all",
    _c10d.broadcast.default: "broadcast",
}
OURS: dict[Any, str] = {op: kind for kind, op in ops.START.items()}
STARTS = STOCK | OURS
WAITS = (STOCK_WAIT, ops.WAIT)
CHAINED = {ops.CHECK, ops.WAIT, *OURS, *ops.BLOCKING.values()}  # A finished graph links these.
LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (torch.__file__, comms.__file__, os.path.dirname(__file__))
)
OPTIONS = "disthooks_options"  # in the meta of a collective's node: what `ctx.update` has set
# In the meta of a node that only lays out a collective's result again, for `emit` with a `dim`.
REARRANGES = "disthooks_rearranges"


@dataclass(frozen=True, eq=False)
class Collective:
    """A collective in a graph: the `node` that starts it, and its wait.

    It carries one tensor or, after `bucket`, several. `parts` lists them either way. It stays valid
    through `ctx.update` and `ctx.move`, and until `ctx.replace` erases it.
    """

    node: Node
    _wait: Node
    _found_spec: Spec
    _rank_set: str
    _splits: tuple[Size, ...] = ()

    @property
    def wait(self) -> Node:
        """It gives the result, or a list of results once one of our ops carries the collective."""
        became_result = self._wait.target is operator.getitem
        return self._wait.args[0] if became_result else self._wait  # type: ignore[return-value]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return inputs_of(self.node)

    @property
    def input(self) -> Node:
        first, *others = self.inputs
        if others:
            warn_once(
                "a pass read `input` of a bucket, and so saw only the first of its tensors. Loop "
                'over `parts`, or register the pass with before="bucket"'
            )
        return first

    @property
    def results(self) -> tuple[Node | None, ...]:
        """The node that holds each input's result, or None where there is no such node."""
        return results_of(self.wait)

    @property
    def parts(self) -> tuple["Part", ...]:
        """Each tensor that it carries."""
        graph, wait = self.node.graph, self.wait
        with graph.inserting_after(wait):
            return tuple(
                Part(self, result or values.call(graph, operator.getitem, wait, index))
                for index, result in enumerate(self.results)
            )

    @property
    def kind(self) -> str:
        """`all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` or `permute`."""
        return self._spec.kind

    @property
    def group(self) -> str:
        """The process group's `group_name`, as PyTorch's ops take it."""
        return self._spec.group

    @property
    def group_name(self) -> str:
        """The mesh's name for the group, like `tp`. Without one, the same as `group`."""
        own = compat.group_named(self.group).group_desc
        fallback = own.removeprefix("mesh_") if own.startswith("mesh_") else self.group
        named = state.current().reporter.group_names.items()
        return next((name for name, group in named if group == self.group), fallback)

    @property
    def group_size(self) -> int:
        return self._spec.size

    @property
    def group_rank(self) -> int:
        """This rank's place in the group.

        Built-in passes must not read it: without a user's hook, ranks share their cached graphs.
        """
        return compat.group_named(self.group).rank()

    @property
    def op(self) -> str | None:
        """The reduction, like `sum`; None for a kind that reduces nothing."""
        return self._spec.op or None

    @property
    def root(self) -> int | None:
        """For a broadcast: the place in the group of the rank that sends."""
        return self._spec.root if self.kind == "broadcast" else None

    @property
    def to(self) -> tuple[int, ...] | None:
        """For a permute: the rank at place `i` of the group sends to place `to[i]`."""
        return self._spec.targets or None

    @property
    def dtype(self) -> torch.dtype:
        return value(self.inputs[0]).dtype

    @property
    def device(self) -> torch.device:
        return value(self.inputs[0]).device

    @property
    def nbytes(self) -> int | None:
        """The size of the inputs, or None if it is symbolic."""
        numels = self._numels
        return None if numels is None else sum(numels) * self.dtype.itemsize

    @property
    def splits(self) -> tuple[tuple[Size, ...], tuple[Size, ...]] | None:
        """For an all-to-all: the rows that it receives from each rank, and those that it sends."""
        size = self.group_size
        return (self._splits[:size], self._splits[size:]) if self._splits else None

    @property
    def codec(self) -> str | None:
        return self._spec.codec or None

    @property
    def options(self) -> Mapping[str, Any]:
        """What passes have set with `ctx.update`. A later pass should leave those as they are."""
        return MappingProxyType(self.node.meta.get(OPTIONS, {}))

    @property
    def parameters(self) -> tuple[str, ...]:
        """The parameters of a data_parallel model whose gradients it carries."""
        return tuple(name for origin in self._origins for name in _parameters(origin))

    @property
    def weights(self) -> tuple[str, ...]:
        """The parameters of a sharded data_parallel model that it gathers."""
        return tuple(name for origin in self._origins for name in _weights(origin))

    @property
    def source(self) -> str:
        """Where the program has it, like `model.py:88`."""
        sources = (origin.source for origin in self._origins if origin.source)
        return next(sources, None) or source_of(self.node)

    @property
    def _spec(self) -> Spec:
        is_ours = self.node.target in OURS
        return parse_spec(str(self.node.args[1])) if is_ours else self._found_spec

    @property
    def _numels(self) -> tuple[int, ...] | None:
        numels: Any = tuple(tracing.constant(value(each).numel()) for each in self.inputs)
        return None if None in numels else numels

    @property
    def _shapes(self) -> list[tuple[int, ...]] | None:
        """The shapes of the inputs, or None if any size is symbolic."""
        shapes: Any = [tuple(map(tracing.constant, value(each).shape)) for each in self.inputs]
        return None if any(None in shape for shape in shapes) else shapes

    @property
    def _wire_bytes(self) -> int | None:
        if self.codec not in CODECS or not (shapes := self._shapes):
            return self.nbytes
        return payload_bytes(self.kind, CODECS[self.codec], self.group_size, shapes)

    @property
    def _splits_by_rank(self) -> tuple[Size, ...]:
        """The splits in the order of the global ranks, which may not be the group's."""
        if not self._splits:
            return ()
        members = dist.get_process_group_ranks(compat.group_named(self.group))
        order = sorted(range(len(members)), key=members.__getitem__)
        return tuple(self._splits[half + index] for half in (0, len(order)) for index in order)

    @property
    def _origins(self) -> tuple[Origin, ...]:
        return origins_of(self.node)

    @property
    def _origin(self) -> Origin:
        return Origin.union(self._origins)

    def __repr__(self) -> str:
        first, *others = self.inputs
        shapes = f"of {len(others) + 1} tensors" if others else values.describe(value(first))
        return " ".join(word for word in (self.kind, self._spec.action, shapes) if word)


@dataclass(frozen=True)
class Part:
    """One tensor of a `collective`, and the node that gives its `result`.

    It reads the same inside a bucket and outside, and follows the edits of the running pass.
    """

    collective: Collective
    result: Node

    @property
    def input(self) -> Node:
        index, carried = self._index, self.collective.node.args[0]
        return carried if isinstance(carried, Node) else carried[index]  # type: ignore[index,return-value]

    @property
    def nbytes(self) -> int | None:
        """The size of the input, or None if it is symbolic."""
        fake = value(self.input)
        return tracing.constant(fake.numel() * fake.itemsize)

    @property
    def source(self) -> str:
        return self._origin.source or source_of(self.collective.node)

    @property
    def parameters(self) -> tuple[str, ...]:
        """Those whose gradients it holds."""
        return _parameters(self._origin)

    @property
    def weights(self) -> tuple[str, ...]:
        """The sharded parameters of which it is this rank's part."""
        return _weights(self._origin)

    @property
    def aliases(self) -> tuple[str, ...]:
        """Every full name that those parameters have: tied ones, and those in identical blocks."""
        return self._origin.aliases

    @property
    def _index(self) -> int:
        if values.is_erased(self.result):
            raise ValueError("this part has been replaced, and is no longer in the graph")
        return self.result.args[1] if self.result.target is operator.getitem else 0  # type: ignore[return-value]

    @property
    def _origin(self) -> Origin:
        index = self._index
        return origins_of(self.collective.node)[index]


def _parameters(origin: Origin) -> tuple[str, ...]:
    return origin.names if origin.is_gradient or origin.role == GRADIENT else ()


def _weights(origin: Origin) -> tuple[str, ...]:
    return origin.names if origin.role == WEIGHT else ()


def results_of(wait: Node) -> tuple[Node | None, ...]:
    if wait.target is STOCK_WAIT:
        return (wait,)
    picked = {user.args[1]: user for user in wait.users if user.target is operator.getitem}
    return tuple(picked.get(index) for index in range(len(wait.args[2])))  # type: ignore[arg-type]


def carrier_of(result: Node) -> tuple[Node, int] | None:
    """Like `place_of`, and also for what `emit` gives along another dimension than the first."""
    while result.meta.get(REARRANGES):
        result = result.all_input_nodes[0]
    return place_of(result)


def place_of(result: Node) -> tuple[Node, int] | None:
    """If the node is a collective's result: the node that starts that, and the tensor's place."""
    wait: Any = result.args[0] if result.target is operator.getitem else result
    if wait.target is not (STOCK_WAIT if wait is result else ops.WAIT):
        return None
    start = wait.args[0]
    index: Any = 0 if wait is result else result.args[1]
    return (start, index) if start.target in STARTS and len(start.users) == 1 else None


def source_of(node: Node) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    # The user's line or, in a model made of PyTorch's modules alone, one of those.
    choices = (
        [f for f in frames if not f[0].startswith(ours)] for ours in (LIBRARIES, LIBRARIES[1:])
    )
    own = next(filter(None, choices), frames)
    return f"{os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""


def find_collectives(graph: Graph, nodes: Sequence[Node] | None = None) -> list[Collective]:
    """The collectives in the order of their starts. Other communication is a fence."""
    starts = [n for n in (graph.nodes if nodes is None else nodes) if n.target in STARTS]
    groups = known_groups() if starts else {}
    return [found for node in starts if (found := recognize(node, groups))]


def recognize(node: Node, groups: Groups) -> Collective | None:
    """The collective that a call of one of `STARTS` begins, if passes may work on it."""
    args: Any = (*node.args, *node.kwargs.values())
    wait = next(iter(node.users), None)
    if wait is None or len(node.users) > 1 or wait.target not in WAITS:
        return None
    if node.target in OURS:
        spec = parse_spec(args[1])
        if spec.tag or spec.group not in groups:  # A tagged one has its plan already.
            return None
        return Collective(node, wait, spec, groups[spec.group][1], tuple(args[2]))
    kind, group = STOCK[node.target], args[-1]
    if not isinstance(group, str) or group not in groups:
        return None
    size, rank_set = groups[group]
    splits = (*args[1], *args[2]) if kind == "all_to_all" else ()
    if kind == "all_to_all" and len(splits) != 2 * size:
        return None
    if kind == "broadcast" and args[1] not in range(size):
        return None
    op = args[1] if kind in ("all_reduce", "reduce_scatter") else ""
    root = args[1] if kind == "broadcast" else -1
    spec = Spec(kind, group, size, value(args[0]).device.type, op, root=root)
    return Collective(node, wait, spec, rank_set, splits)
