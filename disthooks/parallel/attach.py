"""Gives stock DDP and FSDP2 models our transports, codecs and check, and says what it did."""

import functools
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from comms import compat
from comms.compat import autograd
from comms.text import warn_once
from comms.training.attach_vote import AttachVote
from comms.training.ddp import Averager, broadcast_buffers
from comms.training.fsdp import ShardCollectives
from comms.training.routing import Encoding, Piece, Routing
from comms.watch import profile
from comms.watch.drift import WeightWatch
from disthooks.compat import wrappers
from disthooks.compat.wrappers import ShardSet
from disthooks.parallel import model_numbers

RoutingFor = Callable[[dist.ProcessGroup], Routing]
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def attach(model: nn.Module, routing_for: RoutingFor, again: bool) -> list[str] | None:
    """Gives a sentence on each kind of model in `model`, or None if it has none of either.

    Without `again`, what is attached already stays as it is. If attaching fails, there is a
    warning, and the model stays with PyTorch on all ranks.
    """
    try:
        replicated = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
        sharded = wrappers.shard_sets(model)
    except Exception as error:
        _warn_of_failure(_title(model), error)
        return []
    if not (replicated or sharded):
        return None
    said = [_attach_ddp(each, routing_for, again) for each in replicated]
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
        names[id(parameter)][_WRAPPERS.sub("", name)] = None
    return {key: tuple(each) for key, each in names.items()}


class _Hook:
    """Our communication hook on one DDP model."""

    def __init__(self, ddp: Any, routing: Routing, vote: AttachVote) -> None:
        self._vote = vote
        self._ddp, self._names = weakref.ref(ddp), _parameter_names(ddp.module)
        self._watch = WeightWatch(ddp.process_group.group_name, self._replicated)
        self.theirs: wrappers.CommHook | None = None
        self.reroute(routing)
        wrappers.on_comm_hook(_hand_over)
        # The model is changed last, and the first of these two changes is the one that can fail.
        wrappers.register_comm_hook(ddp.reducer, self, _Hook.average)
        wrappers.carry_buffers(ddp, self.broadcast)

    def _replicated(self) -> dict[str, Tensor]:
        ddp: Any = self._ddp()
        named = ddp.module.named_parameters()
        return {_WRAPPERS.sub("", n): p for n, p in named if n not in ddp.parameters_to_ignore}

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
            return self.theirs(group, bucket)
        if not self._carries(group):
            return _average_as_ddp_does(ddp, bucket)
        averager = self._averager
        averager.group = group
        averager.counts_joined = wrappers.counts_joined_ranks(ddp)
        if bucket.index() == 0:  # Outside a backward pass, this rank has run out of data.
            self._watch.backward_passed(averager.routing.checked and autograd.is_in_backward())
        return averager.average(bucket)

    def broadcast(self, buffers: list[Tensor], source: int, stock: Callable[[], None]) -> None:
        ddp: Any = self._ddp()
        if buffers and self._carries(ddp.process_group):
            broadcast_buffers(buffers, self._averager.routing, ddp.process_group, source, stock)
        else:
            stock()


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


def _attach_ddp(ddp: Any, routing_for: RoutingFor, again: bool) -> str | None:
    title, group = f"DDP({_title(ddp.module)})", ddp.process_group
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
        said = _hook_ddp(ddp, title, routing, vote)
    except Exception as error:
        _warn_of_failure(title, error)
    attached = _hooks[ddp.reducer] is not None
    if not (was_attached or (is_copy and attached)):  # Ranks cannot pair up their copies yet.
        vote.cast(group, label, attached)
    return said


def _hook_ddp(ddp: Any, title: str, routing: Routing, vote: AttachVote) -> str:
    if name := wrappers.comm_hook_of(ddp):
        return f"left {title} alone: it has a communication hook of its own, {name}"
    if wrappers.steps_in_backward(ddp):
        return f"left {title} alone: its optimizer steps in a communication hook"
    gloo = compat.is_gloo(ddp.process_group, ddp.device_type)
    backend = dist.get_backend(ddp.process_group)
    travel = _travel(routing.gradients, routing, gloo, backend)
    if hook := _hooks[ddp.reducer]:
        hook.reroute(routing)
    elif gloo or routing.gradients or profile.is_wanted():
        _hooks[ddp.reducer] = _Hook(ddp, routing, vote)
    else:
        return f"left {title} alone: with no codec, {backend} is quickest by itself"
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


class _AllGather(wrappers.StockAllGather):
    def __init__(self, ours: ShardCollectives, pieces: tuple[Piece, ...], vote: AttachVote) -> None:
        self._ours, self._pieces, self._vote = ours, pieces, vote

    @compat.without_dynamo
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> dist.Work | None:
        arguments = (output_tensor, input_tensor, group, async_op)
        stock = functools.partial(super().__call__, *arguments)
        if group not in compat.groups() or not self._vote.passed():
            return stock()
        return self._ours.all_gather(*arguments, self._pieces, stock)


class _ReduceScatter(wrappers.StockReduceScatter):
    def __init__(self, ours: ShardCollectives, pieces: tuple[Piece, ...], vote: AttachVote) -> None:
        self._ours, self._all, self._pieces, self._vote = ours, pieces, pieces, vote

    def expect(self, have_gradients: Iterable[bool]) -> None:
        self._pieces = tuple(itertools.compress(self._all, have_gradients))

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: Any,
        op: Any,
        async_op: bool = False,
    ) -> None:
        arguments = (output_tensor, input_tensor, group, op)
        stock = functools.partial(super().__call__, *arguments)
        if group in compat.groups() and self._vote.passed():
            self._ours.reduce_scatter(*arguments, self._pieces, stock)
        else:
            stock()


_tried: weakref.WeakSet[Any] = weakref.WeakSet()  # FSDP2's parameter groups


def _attach_fsdp(
    model: nn.Module, sets: list[ShardSet], routing_for: RoutingFor, again: bool
) -> str | None:
    title = f"FSDP2({_title(model).removeprefix('FSDP')})"
    by_group, reasons = defaultdict(list), []
    for each in sets:
        kinds, group = tuple(map(type, each.collectives)), each.process_group
        if each.stock in _tried and not again:
            continue
        if kinds not in ((_AllGather, _ReduceScatter), wrappers.STOCK_COLLECTIVES):
            reasons.append("it has collectives of its own")
        elif reason := _why_not(group) if group else "it shards nothing":
            reasons.append(reason)
        else:
            by_group[group].append(each)
    routings = {group: routing_for(group) for group in by_group}
    attached = []
    for group, members in by_group.items():
        if _carry_shards(model, title, members, routings[group]):
            attached += [(each, routings[group]) for each in members]
    if not attached:
        return f"left {title} alone: {reasons[0]}" if reasons else None
    first, routing = attached[0]
    gloo = compat.is_gloo(first.process_group, first.device.type)
    gradients, weights = (
        _travel(each, routing, gloo, dist.get_backend(first.process_group))
        for each in (routing.gradients, routing.weights)
    )
    said = [f"attached to {title}: its gradients {gradients}, and its weights {weights}"]
    said.append(_details(routing))
    if any(each.is_replicated for each, _ in attached):
        said.append("The all-reduce between HSDP's replicas stays with PyTorch")
    if reasons:
        said.append(f"Left {len(reasons)} of its {len(sets)} parts alone: {reasons[0]}")
    return ". ".join(said)


def _carry_shards(model: nn.Module, title: str, sets: list[ShardSet], routing: Routing) -> bool:
    """Attaches all of a model's sets on one process group, or none of them."""
    _tried.update(each.stock for each in sets)
    label, vote, attached = "FSDP2", AttachVote(title), True
    try:
        label = model_numbers.label_of_shard_set(sets[0].stock)
        routing, named = replace(routing, model=lambda: label), model.named_modules()
        paths = {module: _WRAPPERS.sub("", f"{name}.").lstrip(".") for name, module in named}
        for shards in sets:
            ours, pieces = ShardCollectives(routing), _pieces_of(shards, paths)
            scatter = _ReduceScatter(ours, pieces, vote)
            shards.collectives = _AllGather(ours, pieces, vote), scatter
            shards.before_reducing(scatter.expect)
    except Exception as error:
        _warn_of_failure(title, error)
        attached = False
        for shards in sets:
            shards.restore()
    vote.cast(sets[0].process_group, label, attached)
    return attached


def _pieces_of(shards: ShardSet, paths: dict[nn.Module, str]) -> tuple[Piece, ...]:
    names = (tuple(paths.get(m, "") + name for m, name in each) for each in shards.places())
    return tuple(map(Piece, names, shards.shard_shapes()))
