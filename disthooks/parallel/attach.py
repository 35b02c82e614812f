"""Gives stock DDP and FSDP2 models our transports, codecs and check, and says what it did."""

import functools
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from comms import compat
from comms.compat import autograd
from comms.dispatch.timing import profile
from comms.text import warn_once
from comms.training.ddp import Averager, broadcast_buffers
from comms.training.drift import WeightWatch
from comms.training.fsdp import ShardCollectives
from comms.training.routing import Encoding, Piece, Routing
from disthooks.compat import wrappers
from disthooks.compat.wrappers import ShardSet

RoutingFor = Callable[[dist.ProcessGroup], Routing]
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def attach(model: nn.Module, routing_for: RoutingFor, again: bool) -> list[str] | None:
    """Gives a sentence on each kind of model in `model`, or None if it has none of either.

    Without `again`, what is attached already stays as it is.
    """
    replicated = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    sharded = wrappers.shard_sets(model)
    if not (replicated or sharded):
        return None
    said = [_attach_ddp(each, routing_for, again) for each in replicated]
    said.append(_attach_fsdp(model, sharded, routing_for, again))
    return [sentence for sentence in said if sentence]


def attach_all(listener: Callable[[nn.Module], object]) -> None:
    """For the rest of the process, `listener` gets each model when it is time to attach it."""
    wrappers.on_first_forward(listener)
    wrappers.on_comm_hook(_hand_over)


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


class _Hook:
    """Our communication hook on one DDP model."""

    def __init__(self, ddp: Any, routing: Routing) -> None:
        names: dict[int, tuple[str, ...]] = defaultdict(tuple)
        for name, parameter in ddp.module.named_parameters(remove_duplicate=False):
            names[id(parameter)] += (_WRAPPERS.sub("", name),)
        self._ddp, self._names = weakref.ref(ddp), dict(names)
        self._watch = WeightWatch(ddp.process_group.group_name, self._replicated)
        self.reroute(routing)
        wrappers.register_comm_hook(ddp.reducer, self, _Hook.average)
        wrappers.carry_buffers(ddp, self.broadcast)
        self.theirs: Callable[[dist.GradBucket], Future[Tensor]] | None = None

    def _replicated(self) -> dict[str, Tensor]:
        ddp: Any = self._ddp()
        named = ddp.module.named_parameters()
        return {_WRAPPERS.sub("", n): p for n, p in named if n not in ddp.parameters_to_ignore}

    def reroute(self, routing: Routing) -> None:
        self._averager = Averager(routing, None, self._names)

    @compat.without_dynamo
    def average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if self.theirs:
            return self.theirs(bucket)
        ddp: Any = self._ddp()
        if (group := ddp.process_group) not in compat.groups():  # DDP itself can still use it.
            group.allreduce([bucket.buffer().div_(group.size())]).wait()
            done: Future[Tensor] = Future()
            done.set_result(bucket.buffer())
            return done
        averager = self._averager
        averager.group = group
        averager.counts_joined = wrappers.counts_joined_ranks(ddp)
        # Starting a bucket can block until the peers have theirs. If they use other parameters,
        # they may first need this rank for a collective on another group.
        uneven = ddp.find_unused_parameters or ddp.static_graph
        averager.holds_back = uneven and compat.groups_made() > 1
        if bucket.index() == 0:  # Outside a backward pass, this rank has run out of data.
            self._watch.backward_passed(averager.routing.checked and autograd.is_in_backward())
        return averager.average(bucket)

    def broadcast(self, buffers: list[Tensor], source: int, stock: Callable[[], None]) -> None:
        ddp: Any = self._ddp()
        if buffers and ddp.process_group in compat.groups():
            broadcast_buffers(buffers, self._averager.routing, ddp.process_group, source, stock)
        else:
            stock()


_hooks: weakref.WeakKeyDictionary[Any, _Hook] = weakref.WeakKeyDictionary()  # by DDP's reducer


def _attach_ddp(ddp: Any, routing_for: RoutingFor, again: bool) -> str | None:
    title, group = f"DDP({_title(ddp.module)})", ddp.process_group
    if not wrappers.has_reducer(ddp):
        return f"left {title} alone: it does not use DDP's buckets"
    if (hook := _hooks.get(ddp.reducer)) and not again:
        return None
    if name := wrappers.comm_hook_of(ddp):
        return f"left {title} alone: it has a communication hook of its own, {name}"
    if reason := _why_not(group):
        return f"left {title} alone: {reason}"
    routing, gloo = routing_for(group), compat.is_gloo(group, ddp.device_type)
    backend = dist.get_backend(group)
    if hook:
        hook.reroute(routing)
    elif gloo or routing.gradients or profile.is_wanted():
        _hooks[ddp.reducer] = _Hook(ddp, routing)
    else:
        return f"left {title} alone: with no codec, {backend} is quickest by itself"
    travel = _travel(routing.gradients, routing, gloo, backend)
    return f"attached to {title}: its gradients {travel}. {_details(routing)}"


def _hand_over(reducer: Any, state: Any, theirs: Any) -> bool:
    """A script may register a hook after some steps. DDP would refuse it as a second one."""
    hook = _hooks.get(reducer)
    if not hook or hook.theirs:
        return False
    hook.theirs = functools.partial(theirs, state)
    say(f"DDP's gradients go to the script's own hook from now on, {theirs.__qualname__}")
    return True


def say(sentence: str) -> None:
    if dist.is_initialized() and dist.get_rank() == 0:
        warn_once(sentence)


class _AllGather(wrappers.StockAllGather):
    def __init__(self, ours: ShardCollectives, pieces: tuple[Piece, ...]) -> None:
        self._ours, self._pieces = ours, pieces

    @compat.without_dynamo
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> dist.Work | None:
        arguments = (output_tensor, input_tensor, group, async_op)
        stock = functools.partial(super().__call__, *arguments)
        if group not in compat.groups():
            return stock()
        return self._ours.all_gather(*arguments, self._pieces, stock)


class _ReduceScatter(wrappers.StockReduceScatter):
    def __init__(self, ours: ShardCollectives, pieces: tuple[Piece, ...]) -> None:
        self._ours, self._all, self._pieces = ours, pieces, pieces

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
        if group in compat.groups():
            self._ours.reduce_scatter(*arguments, self._pieces, stock)
        else:
            stock()


def _attach_fsdp(
    model: nn.Module, sets: list[ShardSet], routing_for: RoutingFor, again: bool
) -> str | None:
    paths = {
        module: _WRAPPERS.sub("", f"{name}.").lstrip(".") for name, module in model.named_modules()
    }
    attached, reasons = [], []
    for each in sets:
        kinds, group = tuple(map(type, each.collectives)), each.process_group
        if kinds == (_AllGather, _ReduceScatter) and not again:
            continue
        if kinds not in ((_AllGather, _ReduceScatter), wrappers.STOCK_COLLECTIVES):
            reasons.append("it has collectives of its own")
        elif reason := _why_not(group) if group else "it shards nothing":
            reasons.append(reason)
        else:
            _carry_shards(each, routing := routing_for(group), paths)
            attached.append((each, routing))
    title = f"FSDP2({_title(model).removeprefix('FSDP')})"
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


def _carry_shards(shards: ShardSet, routing: Routing, paths: dict[nn.Module, str]) -> None:
    names = (tuple(paths.get(m, "") + name for m, name in each) for each in shards.places())
    pieces, ours = tuple(map(Piece, names, shards.shard_shapes())), ShardCollectives(routing)
    shards.collectives = _AllGather(ours, pieces), (scatter := _ReduceScatter(ours, pieces))
    shards.before_reducing(scatter.expect)
