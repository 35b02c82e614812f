"""Finds the ops that work on each token by itself, and runs them on some of the tokens.

A tensor's rows are its tokens: its leading dimensions, flattened. A piece of the tensor has some of
those rows in its first dimension, and all of its other dimensions.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from disthooks.context import PassContext

aten = torch.ops.aten
Size = Any  # an int or a SymInt
MATMULS = (aten.mm.default, aten.addmm.default)
_POINTWISE = (torch.ops.prims.convert_element_type.default, aten.clone.default, aten.alias.default)
_RESHAPES = (
    *(op.default for op in (aten.reshape, aten.view, aten._unsafe_view, aten.unsqueeze)),
    *(aten.squeeze.dim, aten.squeeze.dims),
)
# These leave all dimensions alone but the ones in their argument `dim`.
_ALONG_DIM = (
    *(op.default for op in (aten.amax, aten.amin, aten.cat, aten.cumsum, aten.slice_scatter)),
    *(op.default for op in (aten._softmax, aten._log_softmax, aten.split_with_sizes)),
    *(aten.mean.dim, aten.sum.dim_IntList, aten.var.correction, aten.var_mean.correction),
    *(aten.select.int, aten.slice.Tensor, aten.split.Tensor),
)


@dataclass(frozen=True, eq=False)
class Rows:
    """An argument of which a piece needs only its own rows."""

    node: Node
    broadcast_to: tuple[Size, ...] | None = None  # if it repeats along some of the tokens


@dataclass(frozen=True, eq=False)
class Shared:
    """An argument that every piece needs whole, such as a weight."""

    node: Node
    shape: tuple[Size, ...] | None = None  # if it has leading dimensions of 1 to drop


class RowCount:
    """An argument that is the number of rows in the piece."""


@dataclass(frozen=True)
class RowNumbers:
    """An argument that is the place of each row of the piece in the whole tensor."""

    device: torch.device


def _without_node(item: Any) -> Any:
    return (
        type(item).__name__ if isinstance(item, Rows | Shared | RowCount | torch.SymInt) else item
    )


@dataclass(frozen=True)
class Recipe:
    """The call that computes a piece of a node."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Rows | Shared]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [each for each in found if isinstance(each, Rows | Shared)]

    @property
    def row_inputs(self) -> list[Node]:
        """The nodes whose rows are those of the result."""
        return [o.node for o in self.operands if isinstance(o, Rows) and not o.broadcast_to]

    @property
    def symbolic_numbers(self) -> list[torch.SymInt]:
        return [
            each for each in (*self.args, *self.kwargs.values()) if isinstance(each, torch.SymInt)
        ]

    def describe(self) -> str:
        """The call as text, without its operands and its symbolic numbers."""
        return str((self.target, map_aggregate((self.args, self.kwargs), _without_node)))

    def call(
        self, ctx: PassContext, piece: Callable[[Any], Node], whole: Callable[[Node], Node]
    ) -> Node:
        """Adds the call to the graph. `piece` and `whole` give the nodes of its operands."""

        def argument(item: Any) -> Any:
            if isinstance(item, Shared) and item.shape is not None:
                return ctx.call(aten.reshape.default, whole(item.node), list(item.shape))
            if isinstance(item, Shared):
                return whole(item.node)
            if isinstance(item, RowCount):
                return shape_of(piece(self.args[0]))[0]
            return piece(item) if isinstance(item, Rows | RowNumbers) else item

        args: Any = map_aggregate(self.args, argument)
        kwargs: Any = map_aggregate(self.kwargs, argument)
        node: Node = ctx.call(self.target, *args, **kwargs)
        return node


def shape_of(node: Node) -> tuple[Size, ...]:
    """For a node with several results, the shape of the first."""
    fake = node.meta.get("val")
    fake = fake[0] if isinstance(fake, list | tuple) and fake else fake
    return tuple(fake.shape) if isinstance(fake, torch.Tensor) else ()


def same(first: Size, second: Size) -> bool:
    """Whether two sizes are always equal. It adds no guard."""
    return str(first) == str(second) or statically_known_true(first == second)


def token_dims(node: Node, rows: Size) -> int:
    """How many leading dimensions make up the rows, or 0 if none do."""
    product = 1
    for count, size in enumerate(shape_of(node), 1):
        if same(product := product * size, rows):
            return count
    return 0


def row_shape(node: Node, rows: Size) -> tuple[Size, ...]:
    return shape_of(node)[token_dims(node, rows) :]


def stretches(graph: Graph, ctx: PassContext) -> dict[Node, int]:
    """Numbers the runs of nodes between fences."""
    fences = (int(ctx.is_fence(node)) for node in graph.nodes)
    return dict(zip(graph.nodes, itertools.accumulate(fences), strict=True))


def is_decoding(node: Node) -> bool:
    """Whether the tensor is a batch of sequences with one token each."""
    shape = shape_of(node)
    return len(shape) > 2 and same(shape[-2], 1)


def read_sizes_from_inputs(ctx: PassContext, node: Node) -> None:
    """Frees a tensor from the nodes that only read its sizes."""
    for user in [user for user in node.users if user.target is aten.sym_size.int]:
        dim: Any = user.args[1]
        if isinstance(size := ctx.sizes(node)[dim], Node) and size is not user:
            ctx.replace(user, size)


def zero_padding(rows: torch.Tensor, numbers: torch.Tensor, count: int) -> torch.Tensor:
    """Zeros the rows whose `numbers` are `count` or more."""
    column = numbers.view(numbers.shape[0], *[1] * (rows.dim() - 1))
    return torch.where(column < count, rows, 0)


def has_several_results(node: Node) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)


def start_of(result: Node) -> Node:
    """The node that starts the collective of which this is the result."""
    wait = result.all_input_nodes[0]
    return wait.all_input_nodes[0] if has_several_results(wait) else wait


def is_view(node: Node) -> bool:
    source: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(source.target, "is_view", False)


def recipe_for(node: Node, rows: Size) -> Recipe | None:
    """How to compute some of the node's `rows`, if each depends only on the same row of others."""
    if node.op != "call_function" or not (lead := token_dims(node, rows)):
        return None
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return recipe_for(source, rows) and Recipe(node.target, (Rows(source), node.args[1]), {})
    # Pieces are joined in a contiguous tensor, and a reader may rely on the strides.
    if not (is_view(node) or _is_contiguous(node)):
        return None
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return None
    if node.target in MATMULS:
        return _matmul(node) if lead == 1 else None
    if torch.Tag.pointwise in tags or node.target in _POINTWISE:
        return _with_operands(node, lambda each: _broadcast(each, shape_of(node), lead))
    if node.target is aten._to_copy.default and "device" not in node.kwargs:
        return _with_operands(node, Rows)
    if node.target is aten.native_layer_norm.default:
        return _layer_norm(node, lead)
    if node.target in _ALONG_DIM:
        return _along_dim(node, rows, lead)
    return _view(node, rows, lead)


def _is_contiguous(node: Node) -> bool:
    fake = node.meta["val"]
    for tensor in fake if has_several_results(node) else [fake]:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            return False
        step = 1
        for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
            if not (same(size, 1) or same(stride, step)):
                return False
            step *= size
    return True


def _with_operands(node: Node, operand: Callable[[Node], Rows | Shared]) -> Recipe:
    def argument(item: Any) -> Any:
        if not isinstance(item, Node):
            return item
        fake = item.meta["val"]
        if isinstance(fake, int | torch.SymInt):  # Its node may read a tensor that is now cut.
            return fake
        return operand(item) if isinstance(fake, torch.Tensor) else Shared(item)

    args: Any = map_aggregate(node.args, argument)
    kwargs: Any = map_aggregate(node.kwargs, argument)
    return Recipe(node.target, args, kwargs)


def _broadcast(operand: Node, result: Sequence[Size], lead: int) -> Rows | Shared:
    own = shape_of(operand)
    aligned = (1,) * (len(result) - len(own)) + own
    if all(same(size, 1) for size in aligned[:lead]):
        return Shared(operand, aligned[lead:] if len(own) > len(result) - lead else None)
    if all(map(same, aligned[:lead], result[:lead])):
        return Rows(operand)
    return Rows(operand, (*result[:lead], *aligned[lead:]))


def _matmul(node: Node) -> Recipe:
    arguments: Any = node.args
    *bias, left, right = arguments
    added = [_broadcast(each, shape_of(node), 1) for each in bias]
    return Recipe(node.target, (*added, Rows(left), Shared(right)), dict(node.kwargs))


def _layer_norm(node: Node, lead: int) -> Recipe | None:
    """Inductor decomposes this op, but the graphs of `apply_passes` hold it."""
    arguments: Any = node.args
    if lead + len(arguments[1]) > len(shape_of(node)):
        return None
    return _with_operands(node, lambda each: Rows(each) if each is arguments[0] else Shared(each))


def _along_dim(node: Node, rows: Size, lead: int) -> Recipe | None:
    recipe = _with_operands(node, Rows)
    target: Any = node.target
    place = 2 if target is aten.slice_scatter.default else 1
    place = 2 if target in (aten.split.Tensor, aten.split_with_sizes.default) else place
    dims = recipe.args[place] if len(recipe.args) > place else recipe.kwargs.get("dim")
    inputs = recipe.row_inputs
    if dims in (None, []) or any(token_dims(each, rows) != lead for each in inputs):
        return None
    rank = len(shape_of(inputs[0]))
    shifted = [dim % rank - lead + 1 for dim in ([dims] if isinstance(dims, int) else dims)]
    if min(shifted) < 1:
        return None
    new = shifted[0] if isinstance(dims, int) else shifted
    if len(recipe.args) <= place:
        return Recipe(target, recipe.args, {**recipe.kwargs, "dim": new})
    return Recipe(target, (*recipe.args[:place], new, *recipe.args[place + 1 :]), recipe.kwargs)


def _view(node: Node, rows: Size, lead: int) -> Recipe | None:
    source: Any = node.args[0] if node.args else None
    if not isinstance(source, Node) or not (before := token_dims(source, rows)):
        return None
    shape = [RowCount(), *shape_of(node)[lead:]]
    if node.target in _RESHAPES:
        return Recipe(aten.reshape.default, (Rows(source), shape), {})
    if (before, len(shape_of(source))) != (lead, len(shape_of(node))):
        return None
    if node.target is aten.expand.default:
        return Recipe(node.target, (Rows(source), shape), {})
    if node.target is aten.permute.default:
        given: Any = node.args[1]
        order = [dim % len(given) for dim in given]
        if order[:lead] == list(range(lead)):
            return Recipe(
                node.target, (Rows(source), [0, *(d - lead + 1 for d in order[lead:])]), {}
            )
    return None
