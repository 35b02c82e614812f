"""Erases nodes that others have replaced, and works out what the new collectives stand for.

A new collective inherits from the old ones that it makes needless. So the ranks can still compare
their plans after a pass has joined several, or cut one into pieces.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from comms.dispatch import ops
from disthooks.graph import order, values
from disthooks.graph.collectives import OPTIONS, place_of, results_of
from disthooks.graph.origin import ORIGINS, Origin, inputs_of, origins_of

aten = torch.ops.aten
_PERMUTES = (aten.permute.default, aten.t.default, aten.transpose.int)
Place = tuple[Node, int]  # one tensor of a collective: the node that starts it, and its index
Successors = dict[Place, int]  # tensors of new collectives, with how many of those feed each
Freed = dict[Place, tuple[str, ...]]  # with the permutes between it and the replaced node


def erase_replaced(pairs: dict[Node, Node], known: set[Node]) -> list[Node]:
    """Erases the old nodes, whose users already use the new ones. `known` gains the new nodes.

    Returns the inputs of the collectives that were erased.
    """
    successors = _trace(pairs.values(), known)
    known.update(fresh := set(successors))
    kept = set(pairs.values())
    freed = {old: _erase_unused(old, kept) for old in pairs}
    _inherit([(freed[old], successors.get(new, {}), new) for old, new in pairs.items()], fresh)
    places: dict[Node, set[int]] = defaultdict(set)
    for start, index in (place for each in freed.values() for place in each):
        places[start].add(index)
    return [tensor for start, indices in places.items() for tensor in _remove(start, indices)]


def _trace(ends: Iterable[Node], known: set[Node]) -> dict[Node, Successors]:
    """For each new node, the tensors of new collectives that feed it."""
    successors: dict[Node, Successors] = {}
    pending = [end for end in ends if end not in known]
    while pending:
        node = pending[-1]
        place = place_of(node)
        inputs = [place[0].args[0]] if place else node.all_input_nodes
        if place and not isinstance(inputs[0], Node):  # Only its own tensor of a bucket feeds it.
            inputs = [inputs[0][place[1]]]  # type: ignore[index]
        new: Any = [each for each in inputs if each not in known]
        if missing := [each for each in new if each not in successors]:
            pending += missing
            continue
        successors[pending.pop()] = {
            successor: depth for each in new for successor, depth in successors[each].items()
        }
        if place and place[0] not in known:
            successors[node][place] = len(successors[node])
    return successors


def _erase_unused(end: Node, kept: set[Node]) -> Freed:
    """Erases the local work that only `end` needed, back to the results of collectives."""
    freed: Freed = {}
    pending: list[tuple[Node, tuple[str, ...]]] = [(end, ())]
    while pending:
        node, permutes = pending.pop()
        if node.users or node in kept or values.is_erased(node):
            continue
        if place := place_of(node):
            freed.setdefault(place, permutes)
        elif _can_go(node):
            permutes += (f"permuted{node.args[1:]}",) if node.target in _PERMUTES else ()
            pending += [(each, permutes) for each in node.all_input_nodes]
            node.graph.erase_node(node)
    return freed


def erase_unused(nodes: Iterable[Node]) -> None:
    """Erases the local work that nothing uses. Collectives stay, even if they are unused."""
    for node in nodes:
        _erase_unused(node, set())


def _can_go(node: Node) -> bool:
    """Whether an unused node may be erased. Sizes stay, since Inductor may still need them."""
    is_size = isinstance(node.meta.get("val"), torch.types.py_sym_types)
    needed = is_size or "unbacked_bindings" in node.meta or order.is_random(node)
    return node.op == "call_function" and not needed and not order.has_effect(node)


def _inherit(swaps: Sequence[tuple[Freed, Successors, Node]], fresh: set[Node]) -> None:
    inherited: dict[Place, dict[Place, tuple[Origin, tuple[str, ...]]]] = defaultdict(dict)
    pieces: dict[Place, Successors] = defaultdict(dict)
    for freed, successors, new in swaps:
        for old in freed:
            pieces[old] |= {
                successor: depth
                for successor, depth in successors.items()
                if _origin(successor) == Origin()
            }
            if not pieces[old] and (duplicate := _duplicate(old, new, fresh)):
                # A rank that has summed the same two instead must not pass for one that agrees.
                repeat = _noted(_origin(old), ["a repeat"])
                duplicate.meta[ORIGINS] = (Origin.union([*origins_of(duplicate), repeat]),)
    permutes = {old: notes for freed, _, _ in swaps for old, notes in freed.items()}
    for old, successors in pieces.items():
        kinds = {start: (depth, *_traits(start)) for (start, _), depth in successors.items()}
        alike = Counter(kinds.values())
        for number, successor in enumerate(_numbered(successors), 1):
            origin = _noted(_origin(old), [f"piece {number}"] * (len(successors) > 1))
            inherited[successor][old] = (origin, permutes[old])
            if alike[kinds[successor[0]]] > 1:  # It was cut up, and no later pass is to undo that.
                successor[0].meta[OPTIONS] = {"alone": True, **successor[0].meta.get(OPTIONS, {})}
    updated = {start: list(origins_of(start)) for start in {start for start, _ in inherited}}
    for (start, index), sources in inherited.items():
        # Ranks that permuted the terms of a sum differently would add unrelated elements.
        terms = [sources[old] for old in sorted(sources)]
        notes = [f"term {n} {note}" for n, (_, own) in enumerate(terms, 1) for note in own]
        joined = Origin.union([origin for origin, _ in terms])
        updated[start][index] = _noted(joined, notes if len(terms) > 1 else [])
    for start, origins in updated.items():
        start.meta[ORIGINS] = tuple(origins)


def _numbered(successors: Successors) -> list[Place]:
    """The pieces in the order in which the result uses them, which ranks must then agree on.

    Each rank uses the results of permutes in an order of its own, so those go by their starts.
    """
    permutes = {place for place in successors if place[0].target is ops.START["permute"]}
    return [place for place in successors if place not in permutes] + sorted(permutes)


def _traits(start: Node) -> tuple[object, ...]:
    """What the collectives on the pieces of one tensor share, unlike one on a scale, say."""
    fake = values.value(inputs_of(start)[0])
    return start.target, fake.dtype, fake.dim(), *(a for a in start.args if isinstance(a, str))


def _origin(place: Place) -> Origin:
    origins = place[0].meta.get(ORIGINS)
    return origins[place[1]] if origins else Origin()


def _noted(origin: Origin, notes: Sequence[str]) -> Origin:
    return replace(origin, notes=(*origin.notes, *notes))


def _duplicate(old: Place, new: Node, fresh: set[Node]) -> Node | None:
    """The collective that is identical to `old`, if `new` is computed from its result."""
    start = old[0]
    made = order.ancestors([new], fresh.__contains__)
    for node in (new, *(each for copy in made for each in copy.all_input_nodes)):
        other = (place_of(node) or old)[0]
        if other is not start and (other.target, other.args) == (start.target, start.args):
            return other if len(inputs_of(other)) == 1 else None
    return None


def _remove(start: Node, indices: set[int]) -> list[Node]:
    """Takes tensors out of a collective, and erases it if none is left. Returns their inputs."""
    graph, inputs, wait = start.graph, inputs_of(start), next(iter(start.users))
    results = results_of(wait)
    for result in (results[index] for index in indices):
        if result and result.target is operator.getitem:
            graph.erase_node(result)
    if not (left := [index for index in range(len(inputs)) if index not in indices]):
        graph.erase_node(wait)
        graph.erase_node(start)
        return list(inputs)
    arguments: Any = wait.args
    _, sizes, dims, *rest = arguments
    flat = iter(sizes)
    shapes = [[next(flat) for _ in range(count)] for count in dims]
    start.meta[ORIGINS] = tuple(map(origins_of(start).__getitem__, left))
    start.update_arg(0, [inputs[index] for index in left])
    sizes, dims = [n for i in left for n in shapes[i]], [len(shapes[i]) for i in left]
    values.retarget(wait, ops.WAIT, start, sizes, dims, *rest)
    for place, index in enumerate(left):
        if result := results[index]:
            result.update_arg(1, place)
    return [inputs[index] for index in indices]
