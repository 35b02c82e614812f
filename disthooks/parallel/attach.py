"""The adapters for DDP and FSDP2. They name the parameters in a model's buffers, and say so."""

import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from comms import compat
from comms.compat import autograd
from comms.dispatch.named import Encoding, NamedBuffer, Piece, Routing, naming
from comms.text import optional, warn_once
from comms.training.attach_vote import AttachVote
from comms.training.ddp import Averager
from disthooks.compat import wrappers
from disthooks.compat.wrappers import ShardSet
from disthooks.parallel import model_numbers, replicas

RoutingFor = Callable[[dist.ProcessGroup], Routing]


def attach(model: nn.Module, routing_for: RoutingFor, again: bool) -> list[str] | None:
    """Gives a sentence on each kind of model in `model`, or None if it has none of either.

    Without `again`, what is attached already stays as it is. If attaching fails, there is a
    warning, and the model stays with PyTorch on all ranks.
    """
    try:
        replicated = list(wrappers.ddp_models(model))
        sharded = wrappers.shard_sets(model)
    except Exception as error:
        _warn_of_failure(_title(model), error)
        return []
    if not (replicated or sharded):
        return None
    said = [_attach_ddp(*each, routing_for, again) for each in replicated]
    said.append(_attach_fsdp(model, sharded, routing_for, again))
    return [sentence for sentence in said if sentence]


def _warn_of_failure(title: str, error: Exception) -> None:
    warn_once(f"left {title} alone: attaching it failed with {error!r}")


def _why_not(group: dist.ProcessGroup) -> str | None:
    if group not in compat.groups():
        return "its process group has been destroyed"
    if not compat.has_fixed_members(group):
        return "its process group finds its peers by itself"
    if group.size() == 1:
        return "its process group has one rank"
    return "its process group is fake" if dist.get_backend(group) == "fake" else None


def _travel(encodings: Sequence[Encoding], routing: Routing, gloo: bool, backend: str) -> str:
    if not (encodings or gloo):
        return f"go straight to {backend}"
    form = f"as {' or '.join(each.codec for each in encodings)}" if encodings else "exactly"
    return f"travel {form}, by the route {'same_host' if routing.same_host else 'backend'}"


def _details(routing: Routing) -> str:
    checking = f"Ranks are {'' if routing.checked else 'not '}checked"
    least = min((each.min_bytes for each in routing.gradients + routing.weights), default=0)
    return checking + f". A collective under {least / 1024:g} KiB stays exact" * (least > 0)


def _title(model: nn.Module) -> str:
    return type(getattr(model, "_orig_mod", model)).__name__


def _parameter_names(module: nn.Module) -> dict[int, tuple[str, ...]]:
    """The names of each parameter, by its id. A tied parameter has several.

    A module may override `named_parameters`, so that gets only the arguments that DDP gives it.
    """
    named = list(module.named_parameters())
    for path, owner in nn.Module.named_modules(module, remove_duplicate=False):
        named += [(f"{path}.{n}".lstrip("."), p) for n, p in owner.named_parameters(recurse=False)]
    names: dict[int, dict[str, None]] = defaultdict(dict)
    for name, parameter in named:
        names[id(parameter)][wrappers.PREFIXES.sub("", name)] = None
    return {key: tuple(each) for key, each in names.items()}


class _Hook:
    """Our communication hook on one DDP model."""

    def __init__(self, ddp: Any, module: nn.Module, routing: Routing, vote: AttachVote) -> None:
        self._vote = vote
        self._ddp, self._names = weakref.ref(ddp), _parameter_names(module)
        self._watch = replicas.watch_of_ddp(ddp, module)
        self.theirs: wrappers.CommHook | None = None
        self.reroute(routing)
        wrappers.on_comm_hook(_hand_over)
        wrappers.register_comm_hook(ddp.reducer, self, _Hook.average)  # last, as it can fail

    def reroute(self, routing: Routing) -> None:
        ddp = self._ddp
        routing = replace(routing, model=lambda: model_numbers.label_of_ddp(ddp()))
        self._averager = Averager(routing, None, self._names)

    def _carries(self, group: dist.ProcessGroup) -> bool:
        """DDP itself can still use a group that has been destroyed."""
        return group in compat.groups() and self._vote.passed()

    @compat.without_dynamo
    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        ddp: Any = self._ddp()
        group = ddp.process_group
        if self.theirs:
            return self.theirs(bucket)
        if not self._carries(group):
            return _average_as_ddp_does(ddp, bucket)
        averager = self._averager
        averager.group = group
        averager.counts_joined = wrappers.counts_joined_ranks(ddp)
        if bucket.index() == 0:  # Outside a backward pass, this rank has run out of data.
            self._watch.backward_passed(
                lambda: averager.routing.checked and autograd.is_in_backward()
            )
        return averager.average(bucket)


def _average_as_ddp_does(ddp: Any, bucket: dist.GradBucket) -> Future[Tensor]:
    if not wrappers.counts_joined_ranks(ddp):  # DDP tells no hook how many ranks still train.
        raise RuntimeError(
            "join(divide_by_initial_world_size=False) cannot average this model's gradients: "
            "only some ranks could attach it, or its group has been destroyed. Leave it unattached"
        )
    group = ddp.process_group
    work = group.allreduce([bucket.buffer().mul_(1 / group.size())])
    return work.get_future().then(lambda done: done.value()[0])


# By DDP's reducer. None stands for a model that was left alone.
_hooks: weakref.WeakKeyDictionary[Any, _Hook | None] = weakref.WeakKeyDictionary()


def _attach_ddp(ddp: Any, module: nn.Module, routing_for: RoutingFor, again: bool) -> str | None:
    title, group = f"DDP({_title(module)})", ddp.process_group
    if not wrappers.has_reducer(ddp):
        return f"left {title} alone: it does not use DDP's buckets"
    if ddp.reducer in _hooks and not again:
        return None
    if reason := _why_not(group):
        return f"left {title} alone: {reason}"
    routing = routing_for(group)  # A bad option is the caller's error, and so is raised.
    # One rank alone may copy a model and run it, so a copy is numbered at its first collective.
    is_copy = not (again or model_numbers.has_label(ddp))
    label = "a copy" if is_copy else model_numbers.label_of_ddp(ddp)
    was_attached, vote, said = _hooks.setdefault(ddp.reducer), AttachVote(title), None
    try:
        said = _hook_ddp(ddp, module, title, routing, vote)
    except Exception as error:
        _warn_of_failure(title, error)
    attached = _hooks[ddp.reducer] is not None
    with optional("watching a DDP model"):
        replicas.follow_unhooked(ddp, module, routing.checked, not (attached or is_copy))
    if not (was_attached or (is_copy and attached)):  # Ranks cannot pair up their copies yet.
        vote.cast(group, label, attached)
    return said


def _hook_ddp(ddp: Any, module: nn.Module, title: str, routing: Routing, vote: AttachVote) -> str:
    if name := wrappers.comm_hook_of(ddp):
        return f"left {title} alone: it has a communication hook of its own, {name}"
    if wrappers.steps_in_backward(ddp):
        return f"left {title} alone: its optimizer steps in a communication hook"
    gloo = compat.is_gloo(ddp.process_group, ddp.device_type)
    backend = dist.get_backend(ddp.process_group)
    travel = _travel(routing.gradients, routing, gloo, backend)
    if hook := _hooks[ddp.reducer]:
        hook.reroute(routing)
    elif gloo or routing.gradients:
        _hooks[ddp.reducer] = _Hook(ddp, module, routing, vote)
    else:
        return f"{title} is only watched: with no codec, {backend} is quickest by itself"
    return f"attached to {title}: its gradients {travel}. {_details(routing)}"


def _hand_over(reducer: Any, theirs: wrappers.CommHook, name: str) -> bool:
    """A script may register a hook after some steps. DDP would refuse it as a second one."""
    hook = _hooks.get(reducer)
    if not hook or hook.theirs:
        return False
    hook.theirs = theirs
    say(f"DDP's gradients go to the script's own hook from now on, {name}")
    return True


def say(sentence: str) -> None:
    if dist.is_initialized() and dist.get_rank() == 0:
        warn_once(sentence)


class _Names:
    """Names the buffers of one parameter group of FSDP2, as it comes to send each."""

    def __init__(
        self,
        shards: ShardSet,
        pieces: tuple[Piece, ...],
        routings: dict[dist.ProcessGroup, Routing],
        votes: Sequence[AttachVote],
        watch: replicas.ShardWatch | None,
    ) -> None:
        self._watch = watch
        self._shards, self._pieces, self._routings, self._votes = shards, pieces, routings, votes
        self._buffer = functools.lru_cache(16)(self._new_buffer)

    def gathering(self) -> wrappers.Context:
        return self._naming([("all_gather", self._shards.shard_group)], self._pieces)

    def reducing(self, have_gradients: Iterable[bool]) -> wrappers.Context:
        shards, pieces = self._shards, tuple(itertools.compress(self._pieces, have_gradients))
        if self._watch:
            with optional("comparing a model's weights between ranks"):
                self._watch.reducing(shards)
        calls = [("reduce_scatter", shards.shard_group), ("all_reduce", shards.replica_group)]
        return self._naming(calls, pieces)

    def _naming(self, calls: list[tuple[str, Any]], pieces: tuple[Piece, ...]) -> wrappers.Context:
        calls = [call for call in calls if call[1] in self._routings and pieces]
        if self._shards.has_own_collectives() or not all(vote.passed() for vote in self._votes):
            calls = []
        buffers = {call: self._buffer(*call, pieces) for call in calls}
        for buffer in buffers.values():
            buffer.premultiplier = self._shards.premultiplier
        return naming(buffers)

    def _new_buffer(self, kind: str, group: Any, pieces: tuple[Piece, ...]) -> NamedBuffer:
        return NamedBuffer("FSDP2", kind, pieces, self._routings[group])


_tried: weakref.WeakSet[Any] = weakref.WeakSet()  # FSDP2's parameter groups


def _attach_fsdp(
    model: nn.Module, sets: list[ShardSet], routing_for: RoutingFor, again: bool
) -> str | None:
    title = f"FSDP2({_title(model).removeprefix('FSDP').removeprefix('Replicate')})"
    by_groups, reasons = defaultdict(list), []
    for each in (each for each in sets if again or each.stock not in _tried):
        groups = {g: _why_not(g) for g in (each.shard_group, each.replica_group) if g is not None}
        if each.has_own_collectives():
            reasons.append("it has collectives of its own")
        elif usable := tuple(group for group, reason in groups.items() if not reason):
            by_groups[usable].append(each)
        else:
            reasons.append(next(iter(groups.values()), None) or "it shards nothing")
    routings = {group: routing_for(group) for groups in by_groups for group in groups}
    attached = [
        members[0]
        for groups, members in by_groups.items()
        if _name_shards(model, title, members, {group: routings[group] for group in groups})
    ]
    if not attached:
        return f"left {title} alone: {reasons[0]}" if reasons else None
    said = [f"attached to {title}: {_describe_shards(attached[0], routings)}"]
    if reasons:
        said.append(f"Left {len(reasons)} of its {len(sets)} parts alone: {reasons[0]}")
    return ". ".join(said)


def _describe_shards(shards: ShardSet, routings: dict[dist.ProcessGroup, Routing]) -> str:
    def travel(group: dist.ProcessGroup, encodings: Sequence[Encoding]) -> str:
        gloo = compat.is_gloo(group, shards.device.type)
        return _travel(encodings, routings[group], gloo, dist.get_backend(group))

    ways = []
    if within := routings.get(group := shards.shard_group):
        ways.append(f"its gradients {travel(group, within.gradients)}")
        ways.append(f"its weights {travel(group, within.weights)}")
    if between := routings.get(group := shards.replica_group):
        ways.append(f"between replicas its gradients {travel(group, between.gradients)}")
    return f"{', and '.join(ways)}. {_details(within or routings[group])}"


def _name_shards(
    model: nn.Module, title: str, sets: list[ShardSet], routings: dict[dist.ProcessGroup, Routing]
) -> bool:
    """Attaches all of a model's sets that have the same process groups, or none of them."""
    _tried.update(each.stock for each in sets)
    label, votes, attached = "FSDP2", [AttachVote(title) for _ in routings], True
    try:
        label, named = model_numbers.label_of_shard_set(sets[0].stock), model.named_modules()
        labelled = {group: replace(each, model=lambda: label) for group, each in routings.items()}
        paths = {
            module: wrappers.PREFIXES.sub("", f"{name}.").lstrip(".") for name, module in named
        }
        pieces = {shards: _pieces_of(shards, paths) for shards in sets}
        watch = None
        if (between := routings.get(group := sets[0].replica_group)) and between.checked:
            watch = replicas.ShardWatch(group.group_name, pieces, label)
        for shards in sets:
            names = _Names(shards, pieces[shards], labelled, votes, watch)
            shards.surround(names.gathering, names.reducing)
    except Exception as error:
        _warn_of_failure(title, error)
        attached = False
        for shards in sets:
            shards.restore()
    for vote, group in zip(votes, routings, strict=True):
        vote.cast(group, label, attached)
    return attached


def _pieces_of(shards: ShardSet, paths: dict[nn.Module, str]) -> tuple[Piece, ...]:
    names = (tuple(paths.get(m, "") + name for m, name in each) for each in shards.places())
    return tuple(map(Piece, names, shards.shard_shapes()))
