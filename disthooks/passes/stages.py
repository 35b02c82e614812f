"""Orders the pieces that `chunk` makes, so that work on one runs while another travels."""

from collections.abc import Collection, Mapping, Sequence

from torch.fx import Graph, Node

from disthooks.context import PassContext
from disthooks.passes.rows import MATMULS

Stage = list[Node]  # Of its nodes, all first pieces run, then all second ones, and so on.


def stages_of(
    graph: Graph, ctx: PassContext, cut: Mapping[Node, Sequence[Node]], starts: Collection[Node]
) -> list[Stage]:
    """Takes the nodes that are to be cut, each with what its pieces need, and the cut `starts`.

    A stage ends with a collective, or where it needs uncut work that needs the stage. Matmuls that
    no cut node needs, like those of weights' gradients, are kept to hide the next collective.
    """
    stages: list[Stage] = []
    stage: dict[Node, None] = {}
    behind_stage: dict[Node, None] = {}
    spare: dict[Node, None] = {}
    needed = _needed_by(graph, ctx, {*cut, *starts})
    others = {each.node for each in ctx.collectives()}

    def end_stage(*then: dict[Node, None]) -> None:
        stages.append(list(stage))
        stage.clear()
        for nodes in then:
            stages.extend([node] for node in nodes)
            nodes.clear()

    for node in graph.nodes:
        earlier = cut.get(node) or ctx.predecessors(node)
        if node in cut or node in starts:
            if not behind_stage.keys().isdisjoint(earlier):
                end_stage(behind_stage)
            stage[node] = None
            if node in starts:
                end_stage(behind_stage, spare)
        elif node in others or node.op == "output" or ctx.is_fence(node):
            end_stage(behind_stage, spare, {node: None})
        elif node not in needed and (
            node.target in MATMULS or not spare.keys().isdisjoint(earlier)
        ):
            spare[node] = None
        elif any(each in stage or each in behind_stage for each in earlier):
            behind_stage[node] = None
        else:
            stages.append([node])
    return stages


def _needed_by(graph: Graph, ctx: PassContext, ends: set[Node]) -> set[Node]:
    for node in reversed(graph.nodes):
        ends.update(ctx.predecessors(node) if node in ends else ())
    return ends


def run_in_turn(
    graph: Graph, ctx: PassContext, stages: Sequence[Stage], pieces: Mapping[Node, Sequence[Node]]
) -> None:
    """Orders the graph by stages. Any other node runs just before the first that needs it."""
    ctx.collectives()  # This puts the new nodes in a valid order.
    turn: dict[Node, int] = {}
    for stage in stages:
        lists = [pieces.get(node, [node]) for node in stage]
        for index in range(max(map(len, lists), default=0)):
            for each in (each[index] for each in lists if index < len(each)):
                turn.setdefault(each, len(turn))
    fences_behind, last, places = 0, len(turn), {}
    for node in reversed(graph.nodes):
        is_fence, own = ctx.is_fence(node), turn.setdefault(node, last)
        fences_behind += is_fence
        places[node] = (
            node.op != "placeholder",
            node.op == "output",
            -fences_behind,
            is_fence,
            own,
        )
        for each in ctx.predecessors(node):
            turn[each] = min(turn.get(each, own), own)
    ctx.reorder(sorted(graph.nodes, key=places.__getitem__))
