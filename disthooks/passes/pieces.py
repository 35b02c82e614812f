"""Rewrites collectives and the row-wise work around them to run piece by piece."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.graph.collectives import Collective
from disthooks.passes.cuts import Cut, Cutter
from disthooks.passes.regions import Step
from disthooks.passes.rows import (
    RowNumbers,
    Rows,
    is_view,
    read_sizes_from_inputs,
    shape_of,
    start_of,
)
from disthooks.passes.stages import run_in_turn, stages_of

aten = torch.ops.aten


class CutCollective(NamedTuple):
    collective: Collective
    result: Node
    sent: Cut
    received: Cut


def run_in_pieces(
    graph: Graph, ctx: PassContext, chosen: Sequence[CutCollective], steps: dict[Node, Step]
) -> None:
    _Rewrite(graph, ctx, chosen, steps).run()


class _Rewrite:
    def __init__(
        self,
        graph: Graph,
        ctx: PassContext,
        chosen: Sequence[CutCollective],
        steps: dict[Node, Step],
    ) -> None:
        self._graph, self._ctx, self._steps = graph, ctx, steps
        self._cutter = Cutter(ctx)
        self._chosen = {each.collective.node: each for each in chosen}
        self._cuts = {node: step.cut for node, step in steps.items()}
        self._cuts |= {each.result: each.received for each in chosen}
        self._pieces: dict[tuple[Node, Cut, str], list[Node]] = {}
        self._starts: dict[Node, list[Node]] = {}
        self._joined: dict[Node, Node] = {}
        for node in self._cuts:
            read_sizes_from_inputs(ctx, node)
        ctx.collectives()  # This puts the new nodes in a valid order.
        self._shapes = {node: shape_of(node) for node in graph.nodes}

    def run(self) -> None:
        needs = {node: step.inputs for node, step in self._steps.items()}
        needs |= {each.result: [node] for node, each in self._chosen.items()}
        stages = stages_of(self._graph, self._ctx, needs, self._chosen.keys())
        read_whole = self._read_whole()
        inputs = {node: each.collective.input for node, each in self._chosen.items()}
        for node in list(self._shapes):
            if node in self._chosen:
                self._cut_collective(self._chosen[node], inputs[node])
            elif node in self._steps:
                self._cut_work(node)
                if node in read_whole and not is_view(node):
                    self._ctx.replace(node, self._whole(node))
        made = {node: self._pieces[_key(node, cut)] for node, cut in self._cuts.items()}
        run_in_turn(self._graph, self._ctx, stages, made | self._starts)

    def _read_whole(self) -> set[Node]:
        """The cut nodes that uncut work reads, directly or through views."""
        found: set[Node] = set()
        for node in reversed(self._shapes):
            if node in self._steps and node in found and is_view(node):
                found.update(node.all_input_nodes)
            elif node not in self._steps and node not in self._chosen:
                found.update(each for each in node.all_input_nodes if each in self._cuts)
        return found

    def _cut_collective(self, each: CutCollective, tensor: Node) -> None:
        collective, cutter, results = each.collective, self._cutter, []
        rows = self._shapes[tensor][0] if collective.splits else None
        for index, piece in enumerate(self._pieces_of(Rows(tensor), each.sent, rows)):
            splits: Any = collective.splits and [
                [self._ctx.call(_identity, count) for count in cutter.counts(cut, index)]
                for cut in (each.received, each.sent)
            ]
            results.append(self._ctx.emit(collective.kind, piece, like=collective, splits=splits))
        self._pieces[_key(each.result, each.received)] = results
        self._starts[collective.node] = list(map(start_of, results))
        self._ctx.replace(collective, self._whole(each.result))

    def _cut_work(self, node: Node) -> None:
        recipe, cut, input_cut = self._steps[node]
        self._pieces[_key(node, cut)] = [
            recipe.call(
                self._ctx,
                lambda rows, index=index: self._pieces_of(rows, input_cut)[index],  # type: ignore[misc]
                self._whole,
            )
            for index in range(cut.pieces)
        ]

    def _pieces_of(self, operand: Rows | RowNumbers, cut: Cut, rows: Any = None) -> list[Node]:
        if isinstance(operand, RowNumbers):
            numbers = (self._cutter.row_numbers(cut, n, operand.device) for n in range(cut.pieces))
            return list(numbers)
        if (key := _key(operand.node, cut, operand.broadcast_to)) not in self._pieces:
            whole = self._whole(operand.node)
            if operand.broadcast_to:
                whole = self._ctx.call(aten.expand.default, whole, list(operand.broadcast_to))
            self._pieces[key] = self._cutter.split(whole, cut, rows)
        return self._pieces[key]

    def _whole(self, node: Node) -> Node:
        if node not in self._cuts:
            return node
        if node not in self._joined or not self._joined[node].users:  # An unused one may be erased.
            pieces = self._pieces[_key(node, self._cuts[node])]
            self._joined[node] = self._cutter.join(pieces, self._cuts[node], self._shapes[node])
        return self._joined[node]


def _key(node: Node, cut: Cut, broadcast_to: object = None) -> tuple[Node, Cut, str]:
    return node, cut, str(broadcast_to)  # Symbolic sizes have no hash.


def _identity(size: Any) -> Any:
    return size
