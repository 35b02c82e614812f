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
        self._joined: dict[Node, Node] = {}
        for node in self._cuts:
            read_sizes_from_inputs(ctx, node)
        ctx.collectives()  # This puts the new nodes in a valid order.
        self._shapes = {node: shape_of(node) for node in graph.nodes}

    def run(self) -> None:
        stages, read_whole = self._stages(), self._read_whole()
        inputs = {node: each.collective.input for node, each in self._chosen.items()}
        for node in list(self._shapes):
            if node in self._chosen:
                self._cut_collective(self._chosen[node], inputs[node])
            elif node in self._steps:
                self._cut_work(node)
                if node in read_whole and not is_view(node):
                    self._ctx.replace(node, self._whole(node))
        self._reorder(stages)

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
        self._pieces[each.result, each.received, "None"] = results
        self._pieces[collective.node, each.received, "None"] = [start_of(n) for n in results]
        self._ctx.replace(collective, self._whole(each.result))

    def _cut_work(self, node: Node) -> None:
        recipe, cut, input_cut = self._steps[node]
        self._pieces[node, cut, "None"] = [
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
        if (key := (operand.node, cut, str(operand.broadcast_to))) not in self._pieces:
            whole = self._whole(operand.node)
            if operand.broadcast_to:
                whole = self._ctx.call(aten.expand.default, whole, list(operand.broadcast_to))
            self._pieces[key] = self._cutter.split(whole, cut, rows)
        return self._pieces[key]

    def _whole(self, node: Node) -> Node:
        if node not in self._cuts:
            return node
        if node not in self._joined or not self._joined[node].users:  # An unused one may be erased.
            pieces = self._pieces[node, self._cuts[node], "None"]
            self._joined[node] = self._cutter.join(pieces, self._cuts[node], self._shapes[node])
        return self._joined[node]

    def _stages(self) -> list[list[Node]]:
        """The old nodes in lists. Of a list of cut nodes, all first pieces run before all second.

        Uncut work that needs a list's results is put off until the list must end.
        """
        stages: list[list[Node]] = []
        cut: dict[Node, None] = {}
        put_off: dict[Node, None] = {}
        results = {each.result for each in self._chosen.values()}
        starts = {each.node for each in self._ctx.collectives()}

        def end_stage() -> None:
            stages.extend([list(cut), *([node] for node in put_off)])
            cut.clear(), put_off.clear()  # type: ignore[func-returns-value]

        for node in self._shapes:
            if node in results:
                cut[node] = None
            elif node in self._steps or node in self._chosen:
                inputs = self._steps[node].inputs if node in self._steps else node.all_input_nodes
                if not put_off.keys().isdisjoint(inputs):
                    end_stage()
                cut[node] = None
                if node in self._chosen:
                    end_stage()
            elif node in starts or node.op == "output" or self._ctx.is_fence(node):
                end_stage()
                stages.append([node])
            elif any(each in cut or each in put_off for each in self._ctx.predecessors(node)):
                put_off[node] = None
            else:
                stages.append([node])
        return stages

    def _reorder(self, stages: Sequence[Sequence[Node]]) -> None:
        """Runs the stages in turn. Any other node runs just before the first that needs it."""
        ctx = self._ctx
        ctx.collectives()  # This puts the new nodes in a valid order.
        made = {node: pieces for (node, cut, _), pieces in self._pieces.items()}
        made |= {node: self._pieces[node, cut, "None"] for node, cut in self._cuts.items()}
        turn: dict[Node, int] = {}
        for stage in stages:
            is_cut = bool(stage) and (stage[0] in self._cuts or stage[0] in self._chosen)
            lists = [made[node] if is_cut else [node] for node in stage]
            for index in range(max(map(len, lists), default=0)):
                for pieces in lists:
                    turn.update((each, len(turn)) for each in pieces[index : index + 1])
        nodes, fences, places = list(self._graph.nodes), 0, {}
        for node in reversed(nodes):
            turn.setdefault(node, len(turn))
            fences += ctx.is_fence(node)
            places[node] = (node.op == "output", -fences, ctx.is_fence(node), turn[node])
            for each in ctx.predecessors(node):
                turn[each] = min(turn.get(each, turn[node]), turn[node])
        ctx.reorder(sorted(nodes, key=lambda node: (node.op != "placeholder", places[node])))


def _identity(size: Any) -> Any:
    return size
