import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.pass_base import Pass
from disthooks.passes.cuts import Cutter
from disthooks.passes.replication import require_equal
from disthooks.passes.rows import (
    Recipe,
    Rows,
    Shared,
    is_decoding,
    read_sizes_from_inputs,
    recipe_for,
    row_shape,
    same,
    shape_of,
    start_of,
    zero_padding,
)
from disthooks.passes.streams import Stream, streams_behind

aten = torch.ops.aten
_ADDED = "sequence_parallel"  # in the meta of a collective's node: its role
_CHECKPOINT_TAGS = ("recompute", "ac_graph_id")


@dataclass(frozen=True)
class SequenceParallel(Pass):
    """f(all_reduce(x)) == all_gather(f(reduce_scatter(x))), if f works on each token by itself.

    So each rank keeps the residual stream and its norms for its own tokens only. In training, the
    pass first runs on the joint graph, so that the backward pass is given only those tokens too.
    """

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        alike: dict[tuple[str, str], list[Collective]] = defaultdict(list)
        for each in ctx.collectives():
            if _ADDED in each.node.meta:
                continue
            if reason := _why_not(each):
                ctx.skip(each, reason)
            else:
                alike[each.group, str(_tokens(each))].append(each)
        for members in alike.values():
            streams, left = streams_behind(graph, ctx, members, _tokens(members[0]))
            for collective, reason in left.items():
                ctx.skip(collective, reason)
            if streams:
                _Rewrite(graph, ctx, members[0]).run(streams)
        gathers = sum(node.meta.get(_ADDED) == "all_gather" for node in graph.nodes)
        if gathers and ctx.phase != "joint":
            ctx.count("cut by tokens", gathers)


def _why_not(collective: Collective) -> str | None:
    if collective.kind != "all_reduce":
        return "it is no all-reduce"
    if collective.group_size == 1:
        return "its group has one rank"
    if collective.parameters:
        return "it carries the gradients of weights, which have no tokens"
    if len(collective.inputs) > 1:
        return "an earlier pass has bucketed it"
    if collective.op not in ("sum", "avg") or not collective.dtype.is_floating_point:
        return "it is no sum or average of floats"
    if len(shape_of(collective.input)) < 2:
        return "it has fewer than two dimensions, and so no tokens"
    if is_decoding(collective.input):
        return "it has one token for each sequence, as in decoding"
    if statically_known_true(_tokens(collective) < collective.group_size):
        return "it has fewer tokens than its group has ranks"
    return None


def _tokens(collective: Collective) -> Any:
    return math.prod(shape_of(collective.input)[:-1])


class _Rewrite:
    """Rewrites the streams of one group that have the same number of tokens."""

    def __init__(self, graph: Graph, ctx: PassContext, like: Collective) -> None:
        self._graph, self._ctx, self._like = graph, ctx, like
        self._old = set(graph.nodes)
        self._rewritten: set[Node] = set()
        self._cutter, self._tokens = Cutter(ctx), _tokens(like)
        ranks = like.group_size
        if same(self._tokens % ranks, 0):
            self._count = self._tokens // ranks
        else:
            self._count = self._cutter.as_unknown((self._tokens + ranks - 1) // ranks)
        self._padding = ranks * self._count - self._tokens
        numbers = ctx.call(torch.arange, self._count, device=like.device)
        self._numbers = ctx.call(aten.add.Tensor, numbers, like.group_rank * self._count)
        self._own: dict[Node | tuple[Node, str], Node] = {}  # with the shape, if it is broadcast
        self._assumed_equal: dict[Node, bool] = {}  # with whether it has rows
        self._recipes: list[Recipe] = []

    def run(self, streams: Sequence[Stream]) -> None:
        ctx, new = self._ctx, {}
        scattered = {each: self._scatter(each) for stream in streams for each in stream.all_reduces}
        for stream in streams:
            self._compute(stream)
            self._rewritten.update(
                stream.work, (each.parts[0].result for each in stream.all_reduces)
            )
            for node in stream.gathered:
                whole = self._gather(self._own[node], stream.all_reduces[0])
                new[node] = self._cutter.reshaped(whole, shape_of(node))
            new |= {node: self._sum_over_tokens(node) for node in stream.sums}
        require_equal(self._graph, ctx, self._like, self._assumed_equal, self._recipes)
        ctx.collectives()  # This puts the new nodes in a valid order.
        self._checkpoint_alike([*self._own.items(), *new.items()])
        # These only record what each reduce-scatter stands for. Their readers are replaced next.
        stand_ins = []
        for each, own in scattered.items():
            total = ctx.call(torch.sum, own)
            stand_ins.append(ctx.call(aten.expand.default, total, ctx.sizes(each.input)))
            ctx.replace(each, stand_ins[-1])
        for node in sorted(new):  # One by one, as a later one may be computed from an earlier one.
            ctx.replace(node, new[node])
        if self._is_needed(stand_ins):
            raise AssertionError("an all-reduce's result is still read whole")

    def _checkpoint_alike(self, pairs: Sequence[tuple[Any, Node]]) -> None:
        """Has activation checkpointing treat each new node like the old one that it computes."""
        origins = {new: old for old, new in reversed(pairs) if old in self._rewritten}
        origins = {new: old for new, old in origins.items() if isinstance(new, Node)}
        for node in reversed(self._graph.nodes):
            readers = [each for each in node.users if each in origins]
            if node not in self._old and node not in origins and readers:
                origins[node] = origins[min(readers)]
        for node, old in origins.items():
            is_size = not shape_of(node) or "unbacked_bindings" in node.meta
            if node not in self._old and not is_size:
                node.meta.update(
                    {tag: old.meta[tag] for tag in _CHECKPOINT_TAGS if tag in old.meta}
                )

    def _is_needed(self, nodes: Sequence[Node]) -> bool:
        reached, starts = set(nodes), {each.node for each in self._ctx.collectives()}
        for node in self._graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                if node.op == "output" or node in starts or self._ctx.is_fence(node):
                    return True
                reached.add(node)
        return False

    def _scatter(self, all_reduce: Collective) -> Node:
        width, call = shape_of(all_reduce.input)[-1], self._ctx.call
        rows = self._cutter.reshaped(all_reduce.input, [self._tokens, width])
        if not same(self._padding, 0):
            like = {"dtype": all_reduce.dtype, "device": all_reduce.device}
            zeros = call(aten.full.default, [self._padding, width], 0, **like)
            rows = call(aten.cat.default, [rows, zeros])
        own = self._emit("reduce_scatter", rows, all_reduce)
        read_sizes_from_inputs(self._ctx, result := all_reduce.parts[0].result)
        shape = [self._count, *row_shape(result, self._tokens)]
        self._own[result] = self._cutter.reshaped(own, shape)
        return own

    def _compute(self, stream: Stream) -> None:
        for node, recipe in stream.work.items():
            read_sizes_from_inputs(self._ctx, node)
            self._own[node] = self._run(recipe, stream)

    def _run(self, recipe: Recipe, stream: Stream) -> Node:
        self._recipes.append(recipe)
        for shared in (each for each in recipe.operands if isinstance(each, Shared)):
            self._assumed_equal.setdefault(shared.node, False)
        return recipe.call(self._ctx, lambda rows: self._operand(rows, stream), lambda node: node)

    def _operand(self, operand: Rows, stream: Stream) -> Node:
        node = operand.node
        key = (node, str(operand.broadcast_to)) if operand.broadcast_to else node
        if key not in self._own:
            is_noise = node in stream.noise and not operand.broadcast_to
            if recipe := is_noise and recipe_for(node, self._tokens):
                self._own[key] = self._run(recipe, stream)
            else:
                self._own[key] = self._own_rows(operand)
            if node not in stream.noise and node not in stream.replicated:
                self._assumed_equal[node] = True
        return self._own[key]

    def _own_rows(self, operand: Rows) -> Node:
        """A copy, since a view would keep all rows alive. Padding repeats the last row."""
        call, whole = self._ctx.call, operand.node
        if operand.broadcast_to:
            whole = call(aten.expand.default, whole, list(operand.broadcast_to))
        flat = self._cutter.reshaped(whole, [self._tokens, *row_shape(whole, self._tokens)])
        numbers = call(torch.clamp_max, self._numbers, self._tokens - 1)
        rows: Node = call(aten.index.Tensor, flat, [numbers])
        return rows

    def _gather(self, own: Node, like: Collective) -> Node:
        whole = self._emit("all_gather", own, like)
        if same(self._padding, 0):
            return whole
        return self._cutter.parts(whole, [self._tokens, self._padding])[0]

    def _sum_over_tokens(self, node: Node) -> Node:
        """Each rank adds up its own tokens, as for the gradient of a norm's weight."""
        call, dtype = self._ctx.call, node.meta["val"].dtype
        terms = self._own[node.all_input_nodes[0]]
        if not same(self._padding, 0):
            terms = call(zero_padding, terms, self._numbers, self._tokens)
        wide = torch.promote_types(dtype, torch.float32)
        total = call(aten.sum.dim_IntList, terms, [0], dtype=wide)
        total = self._emit("all_reduce", total, self._like.group, op="sum")
        return self._cutter.reshaped(call(torch.Tensor.to, total, dtype), shape_of(node))

    def _emit(self, kind: str, tensor: Node, like: Collective | str, **op: Any) -> Node:
        result: Node = self._ctx.emit(kind, tensor, like=like, **op)
        start_of(result).meta[_ADDED] = kind
        return result
