"""What a pass is given beside the graph. The built-in passes get nothing more."""

import functools
from collections import Counter
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NamedTuple, NotRequired, TypedDict, Unpack, overload

import torch
import torch.distributed as dist
from torch.fx import Graph, Node
from torch.fx.node import Target

from comms.spec import KINDS
from disthooks.errors import unknown
from disthooks.graph import emitting, order, values
from disthooks.graph.collectives import (
    Collective,
    Part,
    carrier_of,
    find_collectives,
    group_called,
    source_of,
)
from disthooks.graph.editor import Editor
from disthooks.graph.emitting import Splits
from disthooks.graph.state import PassStates
from disthooks.graph.values import Size

Item = Node | Collective | Part


class Skip(NamedTuple):
    what: str
    reason: str
    source: str


class _EmitOptions(TypedDict):
    like: Collective | Part | str | dist.ProcessGroup
    op: NotRequired[str | None]
    splits: NotRequired[Splits | None]
    dim: NotRequired[int]
    root: NotRequired[int | None]
    to: NotRequired[Sequence[int] | None]


class PassContext:
    """Facts about the graph, tools to edit it, and ways to say what was done."""

    def __init__(
        self, graph: Graph, stage: str, phase: str, graph_id: int, pass_name: str = ""
    ) -> None:
        self.rank: int = dist.get_rank() if dist.is_initialized() else 0
        self.world_size: int = dist.get_world_size() if dist.is_initialized() else 1
        self.stage = stage
        self.phase = phase
        self.graph_id = graph_id
        self._graph = graph
        self._editor = Editor(graph)
        self._states = PassStates(graph, self._editor, pass_name)
        self._knows_buckets = False  # The pass has asked for `parts`.
        self._counts: Counter[str] = Counter()
        self._skipped: list[Skip] = []

    # Reading the graph

    def collectives(self) -> list[Collective]:
        """The graph's collectives as they are now, in the order in which they start."""
        self._editor.sort()
        return find_collectives(self._graph)

    def parts(self, kind: str | None = None) -> list[Part]:
        """Each tensor that the collectives carry, or those of one kind, whether bucketed or not."""
        self._knows_buckets = True
        if kind not in (None, *KINDS):
            raise unknown("kind of collective", str(kind), KINDS)
        chosen = (each for each in self.collectives() if kind in (None, each.kind))
        return [part for each in chosen for part in each.parts]

    def group(self, name: str) -> str:
        """What `Collective.group` is for a name like `tp`. Raises ValueError if no group has it."""
        return group_called(name)

    def depends(self, node: Item, on: Item) -> bool:
        """Whether `node` needs the result of `on`, directly or not."""
        return self._editor.depends(_start(node), _end(on))

    def predecessors(self, node: Node) -> list[Node]:
        """The nodes that `node` must directly follow. Random ops, say, must keep their order."""
        return self._editor.needs.of(node)

    def is_fence(self, node: Node) -> bool:
        """Whether the node has an effect, such as a mutation, that nothing may move across."""
        return self._editor.is_fence(node)

    def independent(self, collectives: Sequence[Collective]) -> list[list[Collective]]:
        """The collectives in sets, each of which could be replaced by a single one.

        Within a set, none depends on another and no fence parts them.
        """
        return self._editor.independent(collectives)

    def overlaps(self, collective: Collective) -> bool:
        """Whether any work runs between the collective's start and its wait."""
        self._editor.sort()
        return order.hides_behind_work(collective.node, collective.wait)

    # Changing it

    def call(self, target: Target, *args: Any, **kwargs: Any) -> Any:
        """Add local work, and return the node of its result, which has its `meta["val"]` at once.

        `target` is an op, like `torch.ops.aten.mul.Tensor`, or any function of tensors, like
        `torch.relu` or a lambda. A function is traced, and may return a tuple.
        """
        if any(isinstance(each, Part | Collective) for each in (*args, *kwargs.values())):
            raise TypeError("call takes nodes, such as part.input or part.result, and not a part")
        return self._editor.call(target, args, kwargs)

    def sizes(self, node: Node) -> list[Size]:
        """A tensor's shape, as arguments for `call`: numbers, and nodes where it is symbolic."""
        return self._editor.sizes(node)

    @overload
    def emit(self, kind: str, input: Node, **options: Unpack[_EmitOptions]) -> Node: ...

    @overload
    def emit(
        self, kind: str, input: Sequence[Node], **options: Unpack[_EmitOptions]
    ) -> list[Node]: ...

    def emit(
        self,
        kind: str,
        input: Node | Sequence[Node],
        *,
        like: Collective | Part | str | dist.ProcessGroup,
        op: str | None = None,
        splits: Splits | None = None,
        dim: int = 0,
        root: int | None = None,
        to: Sequence[int] | None = None,
    ) -> Node | list[Node]:
        """Add a collective, and return the node of its result. A list of inputs makes a bucket.

        It takes the group and the options of `like`, and by default its op and its splits. It
        starts right before `like`, or else as soon as its inputs are there. Where the graph has no
        collective to go by, `like` may be a process group or its name.

        `dim` is the dimension that is gathered, scattered or exchanged. A broadcast takes the
        place of its `root` in the group. In a permute, the rank at place `i` sends to `to[i]`.
        """
        like = like.group_name if isinstance(like, dist.ProcessGroup) else like
        model = self.group(like) if isinstance(like, str) else self._collective(like)
        inputs: list[Any] = list(input) if isinstance(input, list | tuple) else [input]
        details = emitting.Details(op, splits, dim, root, to)
        make = functools.partial(emitting.emit, kind, inputs, emitting.template_of(model), details)
        results = self._editor.add_collective(
            make, inputs, None if isinstance(model, str) else model.node
        )
        return results[0] if isinstance(input, Node) else results

    def update(
        self,
        collective: Collective | Part | Node,
        *,
        codec: str | EllipsisType | None = ...,
        min_bytes: int | EllipsisType = ...,
        same_host: bool | EllipsisType = ...,
        alone: bool | EllipsisType = ...,
    ) -> None:
        """Set how a collective travels. The built-in passes do not change what has been set.

        The node of its result, as `emit` gives it, names a collective too. A part leaves its
        bucket, so that the other tensors keep their options.

        `codec` is a codec's name, or None for exact. Below `min_bytes`, the codec is left out.
        `same_host` allows shared memory. With `alone`, no pass joins it with another collective.
        """
        given = {"codec": codec, "min_bytes": min_bytes, "same_host": same_host, "alone": alone}
        if isinstance(part := collective, Part) and len(part.collective.inputs) > 1:
            collective = self.emit(part.collective.kind, part.input, like=part)
            self.replace(part, collective)
        collective = self._collective(collective)
        self._editor.require_present(collective.node)
        emitting.update(collective, {name: each for name, each in given.items() if each is not ...})

    def replace(self, old: Item | Sequence[Item], new: Node | Sequence[Node]) -> None:
        """Use `new` for `old`: one node for each node, and for each result of a collective.

        `old` is erased, with the work and the collectives that only it needed. The collectives that
        this pass made to compute `new` are recorded as standing for those. `new` may be computed
        from `old`, which then stays. It may lie anywhere: its readers are moved behind it.
        """
        olds: list[Node] = []
        for each in [old] if isinstance(old, Item) else old:
            self._editor.require_present(each.node if isinstance(each, Collective) else _end(each))
            olds += [p.result for p in each.parts] if isinstance(each, Collective) else [_end(each)]
        replacements = [new] if isinstance(new, Node) else list(new)
        if len(olds) != len(replacements):
            raise ValueError(f"replace needs {len(olds)} new nodes, but got {len(replacements)}")
        # A write stands for itself, so that a state's next value goes on reading the old nodes.
        writes = {write: write for write in self._states.computed_from(olds)}
        self._editor.replace(dict(zip(olds, replacements, strict=True)) | writes)

    def move(self, node: Item, *, before: Item | None = None, after: Item | None = None) -> None:
        """Move a node, or a collective with its wait. What has to go along does.

        Raises ValueError where that would break a dependency or cross a fence.
        """
        if (before is None) == (after is None):
            raise TypeError("move takes either before= or after=")
        self._editor.sort()
        node = node.collective if isinstance(node, Part) else node
        self._editor.move(_start(node), _end(after).next if after else _start(before))  # type: ignore[arg-type]
        if isinstance(node, Collective):
            self._editor.move(node.wait, node.node.next)

    def reorder(self, nodes: Sequence[Node]) -> None:
        """Put all of the graph's nodes in this order. Raises ValueError as `move` does."""
        self._editor.reorder(list(nodes))

    # Keeping state

    def state(
        self,
        part: Part,
        name: str,
        initial: Node | float = 0,
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        scaled: bool = False,
    ) -> Node:
        """The node of a tensor that lasts from step to step, for the parameter of a gradient.

        Each parameter has its own on each rank, and so has each pass. It starts as the node
        `initial`, or is filled with that number and by default shaped like `part.input`. `scaled`
        says that it is proportional to the gradient, and so must follow a `GradScaler`'s scale.
        """
        return self._states.read(part, name, initial, shape, dtype, scaled)

    def set_state(self, state: Node, value: Node) -> None:
        """Give the value that a node from `state` has in the next step."""
        self._states.write(state, value)

    def warm_up(self, part: Part, steps: int) -> None:
        """Have a gradient averaged exactly in its first steps, in which no pass applies to it."""
        self._states.warm_up(part, steps)

    # Reporting

    def count(self, name: str, n: int = 1) -> None:
        """Add to a statistic of this pass."""
        self._counts[name] += n

    def skip(self, node: Item, reason: str) -> None:
        """Record why something was left alone."""
        source = source_of(node) if isinstance(node, Node) else node.source
        what = node.collective if isinstance(node, Part) else node
        self._skipped.append(Skip(repr(what), reason, source))

    def _collective(self, item: Item) -> Collective:
        if isinstance(item, Collective | Part):
            return item.collective if isinstance(item, Part) else item
        if isinstance(item, Node) and not values.is_erased(item) and (place := carrier_of(item)):
            for found in find_collectives(self._graph, [place[0]]):
                return found
        raise TypeError(f"expected a Collective, a Part or the node of a result, not {item!r}")


def _start(item: Item) -> Node:
    item = item.collective if isinstance(item, Part) else item
    return item.node if isinstance(item, Collective) else item


def _end(item: Item) -> Node:
    if isinstance(item, Part):
        return item.result
    return item.wait if isinstance(item, Collective) else item
