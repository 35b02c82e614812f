"""Puts all-reduces on the gradients of data_parallel's parameters, in a backward graph."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from comms import compat
from comms.agreement.plan import digest
from comms.dispatch.ops import GRADIENT
from comms.shapes import memory_order
from comms.spec import Spec
from comms.training.replicas.gradient import TRACED, GradientState, by_parameter, inverse
from comms.training.replicas.in_graph import Slot
from comms.training.replicas.replica import Replica
from disthooks.compat import tracing
from disthooks.graph.collectives import (
    STOCK_WAIT,
    Collective,
    find_collectives,
    memberships,
    source_of,
)
from disthooks.graph.emitting import respecify
from disthooks.graph.origin import ORIGINS, Origin
from disthooks.graph.values import call, value
from disthooks.parallel.naming import Catalog, Listing, Reached, names_in_graph

aten = torch.ops.aten


class Replicated(NamedTuple):
    """An argument of the forward graph that is a parameter of a data_parallel model."""

    name: str  # within its block, if the model has other blocks that may share the graph
    group: str
    order: list[int]
    aliases: tuple[str, ...]  # every full name that it may stand for


_replicated: weakref.WeakKeyDictionary[Any, dict[int, Replicated]] = weakref.WeakKeyDictionary()


def replicated() -> dict[int, Replicated]:
    """The replicated parameters of the graph being compiled, by place among forward's arguments.

    They are found with the forward graph and remembered, as the backward graph may compile later.
    """
    compilation = tracing.compilation()
    if compilation is None:
        return {}
    if by_parameter and tracing.phase() != "backward" and compilation not in _replicated:
        _replicated[compilation] = dict(_find_replicated())
    return _replicated.get(compilation, {})


def _find_replicated() -> Iterator[tuple[int, Replicated]]:
    groups, catalog_of = memberships(), functools.cache(_catalog)
    found: dict[int, GradientState] = {}
    reached = []
    for place, argument in enumerate(tracing.real_arguments()):
        state = by_parameter.get(id(argument.value))
        if not state or not state.parameter.requires_grad or state.ddp():
            continue
        if argument.differentiated:
            raise RuntimeError(TRACED)
        if state.replica.group_name in groups:
            found[place] = state
            reached.append(Reached(catalog_of(state.replica), state.names[0], argument.source))
    for (place, state), named in zip(found.items(), names_in_graph(reached), strict=True):
        order = memory_order(compat.local_part(state.parameter))
        yield place, Replicated(named[0], state.replica.group_name, order, named[1])


def _catalog(replica: Replica) -> Catalog:
    states = replica.gradients.values()
    return {each.names[0]: Listing(each.parameter.shape, each.names) for each in states}


def average(graph: Graph) -> None:
    """Adds an all-reduce for each gradient, in the reverse of the parameters' first uses.

    That is about when their gradients are ready, and unlike the graph's own order it is the same on
    a rank whose batch has another size, or is empty.
    """
    output, parameters = graph.output_node(), replicated()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    last = None
    for slot, place in sorted(tracing.gradient_places(graph).items(), reverse=True):
        total = results[place]
        fake = value(total) if isinstance(total, Node) else None
        if slot not in parameters or not isinstance(fake, torch.Tensor):
            continue
        if tracing.constant(fake.numel()) == 0 or fake.dim() != len(parameters[slot].order):
            continue
        ready = max(graph.find_nodes(op="placeholder")) if total.op == "placeholder" else total
        with graph.inserting_before(max(ready, last or ready).next):
            last = results[place] = _average(total, slot, place, parameters[slot])
        tracing.set_result_strides(graph, place, value(last).stride())
    if last:
        output.update_arg(0, tuple(results))


def _average(total: Node, slot: int, place: int, parameter: Replicated) -> Node:
    graph, order = total.graph, parameter.order
    mine = total if order == sorted(order) else call(graph, aten.permute.default, total, order)
    mine = call(graph, GRADIENT, mine, slot, place, parameter.group, order)
    start = call(graph, tracing.functional_ops.all_reduce.default, mine, "avg", parameter.group)
    origin = Origin(names=(parameter.name,), source=source_of(total), is_gradient=True)
    start.meta[ORIGINS] = (replace(origin, aliases=parameter.aliases),)
    mean = call(graph, STOCK_WAIT, start)
    return (
        mean if order == sorted(order) else call(graph, aten.permute.default, mean, inverse(order))
    )


def _slots_upstream(graph: Graph) -> dict[Node, frozenset[Any]]:
    """For each node that is computed from gradients: their slots."""
    upstream: dict[Node, frozenset[Any]] = {}
    for node in graph.nodes:
        if node.target is GRADIENT:
            upstream[node] = frozenset([node.args[1]])
        elif found := [upstream[each] for each in node.all_input_nodes if each in upstream]:
            upstream[node] = found[0].union(*found[1:]) if found[1:] else found[0]
    return upstream


def mark_added(graph: Graph, collectives: Sequence[Collective]) -> None:
    """Marks each collective that a pass has computed from gradients as one of gradients.

    It runs only when those are averaged, so it must not share a bucket with the program's own.
    """
    added = [c for c in collectives if any(not o.indices and not o.is_gradient for o in c._origins)]
    if not added or not graph.find_nodes(op="call_function", target=GRADIENT):
        return
    upstream, parameters = _slots_upstream(graph), replicated()
    for each in added:
        origins = list(each._origins)
        for index, (tensor, origin) in enumerate(zip(each.inputs, origins, strict=True)):
            if tensor in upstream and not origin.indices and not origin.is_gradient:
                slots = sorted(upstream[tensor])
                names = tuple(parameters[s].name if s in parameters else f"#{s}" for s in slots)
                origins[index] = replace(origin, names=names, is_gradient=True)
        each.node.meta[ORIGINS] = tuple(origins)


def make_conditional(graph: Graph) -> list[Slot]:
    """Has each collective of gradients run only when they are to be averaged."""
    labels: Any = graph.find_nodes(op="call_function", target=GRADIENT)
    if not labels:
        return []
    slots = sorted(Slot(*label.args[1:]) for label in labels)
    upstream = _slots_upstream(graph)
    for each in [c for c in find_collectives(graph) if c.node in upstream]:
        if _is_direct(each):
            _absorb_labels(each)
        else:
            respecify(each, slots="+".join(map(str, sorted(upstream[each.node]))))
    return slots


def _is_direct(collective: Collective) -> bool:
    """Whether the collective still only averages gradients, whatever the passes have done."""
    results: Any = collective.node.graph.output_node().args[0]
    if (collective.kind, collective.op) != ("all_reduce", "avg"):
        return False
    for label, mean in zip(collective.inputs, collective.results, strict=True):
        if label.target is not GRADIENT or len(label.users) > 1 or mean is None:
            return False
        _, _, place, group, order = arguments = label.args
        end = results[place]
        restored = end.target is aten.permute.default and end.args == (mean, inverse(arguments[4]))  # type: ignore[arg-type]
        if group != collective.group or not (end is mean if order == sorted(order) else restored):  # type: ignore[arg-type,type-var]
            return False
        if len(mean.users) > 1 or len(end.users) > 1:
            return False
    return True


def _absorb_labels(collective: Collective) -> None:
    """Erases a collective's `comms::gradient` ops, whose work its own op does without a copy.

    A GPU's exact average becomes a sum, which NVLink SHARP can take. In the graph, the scaling
    fuses with a cast or a reduction that ends a gradient. The backend would take a pass of its own
    for it. Shared memory and the codecs scale at no cost.
    """
    graph, spec, labels = collective.node.graph, collective._spec, collective.inputs
    op = "avg" if _scales_freely(spec) else "sum"
    slots = "+".join(str(label.args[1]) for label in labels)
    respecify(collective, op=op, slots=slots, direct=1)
    for label in labels:
        share: Any = label.args[0]
        if op == "sum":
            with graph.inserting_before(label):
                share = call(graph, aten.mul.Tensor, share, 1 / spec.size)
        label.replace_all_uses_with(share)
        graph.erase_node(label)


def _scales_freely(spec: Spec) -> bool:
    return spec.device == "cpu" or bool(spec.codec) or spec.size == 1


def gradient_forms(collectives: Sequence[Collective], slots: Sequence[int]) -> dict[str, int]:
    """A digest for each group that averages gradients. Other collectives count by their place."""
    forms = {}
    # Slots by their order, since a rank with symbolic sizes has more arguments.
    order = {slot: index for index, slot in enumerate(slots)}

    def places(spec: Spec) -> list[int]:
        return [order[slot] for slot in spec.slot_numbers if slot in order]

    for group in dict.fromkeys(each.group for each in collectives if places(each._spec)):
        specs = [each._spec for each in collectives if each.group == group]
        while not places(specs[-1]):
            specs.pop()
        forms[group] = digest([(s.kind, s.op, s.route, s.codec, places(s)) for s in specs])
    return forms
