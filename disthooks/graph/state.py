"""Puts the states that passes declare into a backward graph, and finds them there again."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from comms.dispatch.ops import GRADIENT
from comms.dispatch.state_ops import READ, WARM_UP, WRITE, Declaration, declared
from comms.training.replicas.stateful import WarmUp
from disthooks.compat import tracing
from disthooks.graph import order, values
from disthooks.graph.collectives import Collective, Part
from disthooks.graph.editor import Editor

_PARAMETERS = "disthooks_parameters"  # in the meta of a `comms::gradient` node


class PassStates:
    """The states of one pass in one graph.

    A write is a fence, so it waits at the end of the graph until the passes are done.
    """

    def __init__(self, graph: Graph, editor: Editor, pass_name: str) -> None:
        self._graph, self._editor, self._pass_name = graph, editor, pass_name
        self._original = frozenset(graph.nodes)
        self._taken: set[tuple[Node, str]] = set()
        self._reads: dict[Node, str] = {}  # with the text of each one's declaration
        self._writes: dict[Node, Node] = {}  # by the read

    def read(
        self,
        part: Part,
        name: str,
        initial: Node | float,
        shape: Sequence[int] | None,
        dtype: torch.dtype | None,
        scaled: bool,
    ) -> Node:
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError(f'the name of a state is an identifier, like "error", not {name!r}')
        gradient = _gradient_of(part)
        like = _first_value(part, initial, shape, dtype)
        sizes: Any = [_static(each) for each in (like.shape if shape is None else shape)]
        if None in sizes or min(sizes, default=0) < 0:
            raise ValueError(f"the sizes of the state {name} must be numbers, and not symbolic")
        dtype = dtype or like.dtype
        if scaled and not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"the state {name} is {dtype}, and so cannot follow a loss scale")
        computed, fill = (initial, 0) if isinstance(initial, Node) else (None, initial)
        slot: Any = gradient.args[1]
        kind, full_name = str(dtype).removeprefix("torch."), self._take(part, gradient, name)
        text = Declaration(slot, full_name, sizes, kind, str(like.device), fill, scaled).to_text()
        node: Node = self._editor.call(READ, (gradient, computed, text), {})
        self._reads[node] = text
        return node

    def write(self, state: Node, value: Node) -> None:
        if state not in self._reads:
            raise ValueError(f"{state} is not a node that ctx.state has given to this pass")
        self._editor.require_present(value)
        text, was, now = self._reads[state], values.value(state), values.value(value)
        if state in self._writes:
            raise ValueError(f"the state {declared(text).name} has its next value already")
        if values.differ(was, now):
            raise ValueError(
                f"the state {declared(text).name} is {values.describe(was)}, so its next value "
                f"cannot be {values.describe(now) or value}"
            )
        self._writes[state] = self._append(WRITE, value, text)

    def warm_up(self, part: Part, steps: int) -> None:
        if not isinstance(steps, int) or steps < 0:
            raise ValueError(f"steps must be a whole number, zero or more, not {steps!r}")
        gradient = _gradient_of(part)
        name = self._take(part, gradient, "warm-up")
        if steps:
            self._append(WARM_UP, gradient, gradient.args[1], name, steps)

    def computed_from(self, nodes: Iterable[Node]) -> list[Node]:
        """The writes whose values the pass has computed from any of these nodes."""
        found, pending = set(), [user for node in nodes for user in node.users]
        while self._writes and pending:
            if (node := pending.pop()) not in found and node not in self._original:
                found.add(node)
                pending += node.users
        return sorted(node for node in found if node.target is WRITE)

    def _take(self, part: Part, gradient: Node, name: str) -> str:
        if (gradient, name) in self._taken:
            raise ValueError(
                f"this pass has asked for the {name} of {', '.join(part.parameters)} already. If "
                "several parts hold that gradient, give their states different names"
            )
        self._taken.add((gradient, name))
        return f"{self._pass_name}.{name}"

    def _append(self, op: Any, *args: Any) -> Node:
        with self._graph.inserting_before(self._graph.output_node()):
            return values.call(self._graph, op, *args)


def _static(size: object) -> int | None:
    return tracing.constant(size) if isinstance(size, int | torch.SymInt) else None


def _first_value(part: Part, initial: object, shape: object, dtype: object) -> torch.Tensor:
    """The fake tensor that gives a state its shape, dtype and device, by default."""
    if isinstance(initial, int | float):
        return values.value(part.input)
    if not (isinstance(initial, Node) and torch.is_tensor(values.value(initial))):
        raise TypeError(
            f"initial must be a number or the node of a tensor, not {type(initial).__name__}. "
            "Make such a node with ctx.call"
        )
    if shape is not None or dtype is not None:
        raise TypeError("a state takes its shape and dtype from the node initial: leave those out")
    return values.value(initial)


def _gradient_of(part: Part) -> Node:
    """The `comms::gradient` node of the one parameter whose gradient the part holds."""
    if not isinstance(part, Part):
        raise TypeError(f"a state belongs to a Part, as ctx.parts gives them, not to {part!r}")
    if part._origin.role:
        raise ValueError(
            f"{', '.join(part._origin.names)} is sharded, and passes cannot keep state for a model "
            "with shard=True"
        )
    feeding = order.ancestors(
        [part.input], lambda _: True, lambda n: () if n.target is GRADIENT else n.all_input_nodes
    )
    found = [node for node in feeding if node.target is GRADIENT]
    if not found:
        raise ValueError(
            f"a state belongs to a parameter of a data_parallel model, but this {part.collective} "
            "holds no gradient of one. Only a backward graph has those: check part.parameters"
        )
    if len(found) > 1:  # An earlier pass has, say, divided it by the norm of all gradients.
        found = [node for node in found if node.meta.get(_PARAMETERS) == part.parameters]
    if len(found) != 1:
        raise ValueError(
            f"a state belongs to one parameter, but this {part.collective} holds the gradients of "
            "several. Register the pass ahead of the one that joins them"
        )
    return found[0]


def name_gradients(collectives: Sequence[Collective]) -> None:
    """Notes each gradient's parameter, while its all-reduce still reads it directly."""
    for each in collectives:
        for tensor, origin in zip(each.inputs, each._origins, strict=True):
            if tensor.target is GRADIENT:
                tensor.meta[_PARAMETERS] = origin.names


def take_warm_ups(graph: Graph) -> list[WarmUp]:
    """Erases the nodes that `ctx.warm_up` has added, and returns what they say."""
    nodes: Any = graph.find_nodes(op="call_function", target=WARM_UP)
    found = [WarmUp(*node.args[1:]) for node in nodes]
    for node in nodes:
        graph.erase_node(node)
    return found


def declarations(graph: Graph) -> list[str]:
    nodes = (n for op in (READ, WRITE) for n in graph.find_nodes(op="call_function", target=op))
    return sorted({str(node.args[-1]) for node in nodes})


def write_early(graph: Graph) -> None:
    """Moves each write behind its value, so that the graph can free what that is computed from."""
    for write in graph.find_nodes(op="call_function", target=WRITE):
        if (value := write.all_input_nodes[0]).op != "placeholder":
            value.append(write)
