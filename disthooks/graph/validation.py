"""What must hold of a graph after every pass, ours or a user's."""

import operator
from typing import Any

from torch.fx import Graph, Node

from comms.dispatch import ops
from comms.shapes import result_shapes
from comms.spec import parse_spec
from disthooks.compat import tracing
from disthooks.graph import normalizing, values
from disthooks.graph.collectives import CHAINED, OURS, STARTS, STOCK, STOCK_WAIT, WAITS


def validate(graph: Graph, before: dict[Node, values.State]) -> None:
    """Raises if a pass has broken the graph. Otherwise brings its fake values up to date."""
    graph.lint()
    if list(graph.nodes)[-1].op != "output" or len(graph.find_nodes(op="output")) != 1:
        raise ValueError("the graph must end in its one output node")
    if graph.find_nodes(op="placeholder") != [node for node in before if node.op == "placeholder"]:
        raise ValueError("the graph's inputs changed")
    _leave_one_wait(graph)
    _require_waits(graph, before)
    values.refresh(graph, before)
    for wait in graph.find_nodes(op="call_function", target=ops.WAIT):
        _require_fitting_inputs(wait)


def _require_fitting_inputs(wait: Node) -> None:
    """Raises if an input of one of our ops no longer fits the result type that its wait holds."""
    start: Any = wait.args[0]
    inputs, spec = list(map(values.value, start.args[0])), parse_spec(start.args[1])
    splits = [values.value(n) if isinstance(n, Node) else n for n in start.args[2]]
    shapes = result_shapes(inputs, spec, splits)
    for node, fake, shape, result in zip(
        start.args[0], inputs, shapes, values.value(wait), strict=True
    ):
        alike = (fake.dtype, len(shape)) == (result.dtype, result.dim())
        if not alike or any(map(tracing.sizes_differ, shape, result.shape)):
            raise ValueError(
                f"{start} gives {values.describe(result)}, but its input {node} is now "
                f"{values.describe(fake)}. To send another type, emit a new collective"
            )


def _require_waits(graph: Graph, before: dict[Node, values.State]) -> None:
    """Raises if the graph reads a collective's result without waiting for it."""
    waited = {state.args[0] for state in before.values() if state.target in WAITS}
    for node in graph.nodes:
        if node.target in STARTS and (node in waited or node not in before):
            if any(user.target not in (STOCK_WAIT, *CHAINED) for user in node.users) or (
                not node.users and node.target in OURS
            ):
                raise ValueError(f"{node} is a collective, so only its wait may read it")
        elif node.target is ops.WAIT and any(u.target is not operator.getitem for u in node.users):
            raise ValueError(f"{node} gives a list of results, and cannot be read as a tensor")


def normalize(graph: Graph) -> None:
    """Ahead of all passes: leave each collective with one tensor, and one wait."""
    _leave_one_wait(graph)
    normalizing.normalize(graph)
    _leave_one_wait(graph)


def _leave_one_wait(graph: Graph) -> None:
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
        queries = [user for user in node.users if user.target in normalizing.SIZE_QUERIES]
        if waits and len(waits) + len(queries) == len(node.users):
            node.append(waits[0])
            for query in queries:
                query.replace_input_with(node, waits[0])
            for wait in waits[1:]:
                wait.replace_all_uses_with(waits[0])
                graph.erase_node(wait)
