"""Sees to it that every gradient of a data_parallel model ends up averaged, once.

A hooked backward graph averages the gradients that it computes; see `averaging`. Any other gradient
(from eager code, under `no_sync`, or from a use outside the model) is averaged when the backward
pass ends, or on arrival if an optimizer steps inside that pass. Whatever else has written to
`.grad` is found when the optimizer steps; see `comparing`.
"""

import contextlib
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from comms import compat
from comms.compat import autograd
from comms.dispatch.communicator import communicator_for
from comms.text import log, warn_once
from comms.training import comparing
from comms.training.buffers import Buffers, copy_all
from comms.training.leftovers import Leftovers
from comms.training.parameter import REFUSED, Tracked
from comms.training.parameter_hooks import ParameterHooks
from comms.watch.drift import WeightWatch

TRACED = (
    "data_parallel needs autograd to run the backward pass, but it was traced into a graph: turn "
    "off Dynamo's compiled_autograd and trace_autograd_ops"
)
_AVERAGED_LATE = (
    "the replicas had different gradients for {} as they were about to be used, so those are now "
    "averaged once more, with no overlap. Something "
    "other than a backward pass wrote different values to `.grad` on each rank. "
    "Whatever read them before, such as clipping, saw the rank's own values"
)
_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
by_parameter: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()  # by id


class Replica:
    """One model's parameters on this rank. The model's `no_sync` keeps it alive."""

    def __init__(
        self,
        model: nn.Module,
        group: dist.ProcessGroup,
        ignored: Collection[str],
        suffix: str,
        buffers: Buffers | None,
    ) -> None:
        """`suffix` follows the model's names wherever the ranks compare them."""
        self.group_name: str = group.group_name
        self.group = weakref.ref(group)
        self.suffix, self.buffers = suffix, buffers
        self.wrapper: Callable[[], object] = lambda: None  # the DDP that has taken our place
        self.has_run = False  # whether it has seen a backward pass
        self._passes = 0  # backward passes that have averaged
        self._model = model
        self._forward_syncs: bool | None = None  # as the latest forward passes asked
        self._forward_is_used = False  # A backward pass, perhaps a nested one, has followed them.
        self._buffers_missed = False  # The model has trained without being called.
        self._parts: dict[int, Counter[int]] = {}  # by backward pass
        self._has_warned = False
        self._kept_local = False  # The latest backward pass ran to its end under `no_sync`.
        earlier_models = (vars(module).get("no_sync") for module in model.modules())
        for replica in (each for each in earlier_models if isinstance(each, Replica)):
            if replica.group_name == self.group_name:
                replica.buffers = None
        for name, parameter in model.named_parameters():
            earlier = by_parameter.get(id(parameter))
            if earlier and (name not in ignored or earlier.replica._model is model):
                earlier.replica.release(earlier.name)
        on_gradient = functools.partial(_on_gradient, weakref.ref(self))
        self.hooks = ParameterHooks(model, ignored, on_gradient)
        self.tracked = {n: Tracked(n, p, self) for n, p in self.hooks.parameters.items()}
        self.names: dict[int, list[str]] = defaultdict(list)  # by id; a tied parameter has several
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.names[id(parameter)].append(name)
        self._leftovers = Leftovers(self.group_name)
        self.checked = True  # until a graph says that its ranks are not
        self._watch = WeightWatch(self.group_name, self.hooks.parameters.copy)
        self._early: list[Tracked] = []
        self._open: set[int] = set()  # backward passes, which reentrant checkpointing nests
        self._missed: dict[str, str] | None = {}  # causes by name, until the warning is given
        by_parameter.update({id(each.parameter): each for each in self.tracked.values()})
        _replicas.add(self)
        _watch_modules()

    @property
    def syncing(self) -> bool:
        """Whether a backward pass averages. As under DDP, its forward pass decides.

        Where there was none, as when only parts of the model were called, it decides by itself.
        """
        return self._wants_sync() if self._forward_syncs is None else self._forward_syncs

    def steps_alone(self) -> bool:
        """Whether `no_sync` has asked for this rank's own gradients, as local SGD does."""
        return not self.syncing if autograd.is_in_backward() else self._kept_local

    def _wants_sync(self) -> bool:
        return bool(vars(self._model).get("require_backward_grad_sync", True))

    @property
    def era(self) -> tuple[int, int]:
        """A refusal holds for one era, as its cause may pass. They grow from 1 step to 128."""
        return min(self._passes + 1, 128).bit_length(), (self._passes + 1) // 128

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Keep gradients local. The next step outside this block averages them all."""
        model: Any = self._model
        syncs, model.require_backward_grad_sync = model.require_backward_grad_sync, False
        try:
            yield
        finally:
            model.require_backward_grad_sync = syncs

    def __reduce__(self) -> Any:
        """A copy or a pickle of the model is a plain model, whose gradients stay local anyway."""
        return functools.partial, (contextlib.nullcontext,)

    def release(self, name: str) -> None:
        """A later `data_parallel` takes the parameter over."""
        del self.tracked[name]
        self.hooks.release(name)

    def before_forward(self, has_gradients: bool, syncs: bool) -> None:
        """The model itself is being called."""
        if has_gradients and (syncs or self._forward_is_used or self._forward_syncs is None):
            self._forward_syncs, self._forward_is_used = syncs, False
        if self.buffers and not self.wrapper():
            if has_gradients:
                self.buffers.before_training(syncs)
                self.buffers.expect_backward()
            else:
                self.buffers.before_evaluating()

    def comes_whole(self, parameter: Tensor) -> bool:
        """Whether the running backward graph is the only source of the parameter's gradient."""
        if (backward := autograd.backward_id()) not in self._parts:
            self._parts[backward] = autograd.gradient_parts()
        return self._parts[backward][id(parameter)] == 1

    def enter(self) -> int:
        """Identifies the running backward pass, and has `_finish` follow it."""
        if (backward := autograd.backward_id()) < 0:
            raise RuntimeError(TRACED)
        self.has_run, self._kept_local = True, False
        if backward not in self._open:
            autograd.after_backward(_End(self, backward))
            self._open.add(backward)
        return backward

    def note(self, name: str, gradient: Tensor) -> None:
        """The hook of a parameter."""
        tracked = self.tracked[name]
        traced = autograd.backward_id() < 0
        if tracked.wrapper() or not (traced or autograd.is_accumulating()):
            return
        backward = self.enter()
        if gradient.is_sparse:
            raise TypeError(f"data_parallel cannot average the sparse gradient of {name}")
        if autograd.gradient_is_read_at_once(tracked.parameter):
            autograd.keep_accumulation_hook_first(tracked.parameter, _on_accumulated)
        tracked.arrive(gradient, backward)

    def average(self, chosen: Sequence[Tracked]) -> None:
        if not (local := [each for each in chosen if each.local]):
            return
        gradients = {each.label: g for each in local if (g := each.take_local()) is not None}
        form = hash(tuple(gradients))
        self._leftovers.average(gradients, repeats=all(each.form == form for each in local))
        for each in local:
            each.form = form
        if self._missed is not None:
            self._missed.update((each.name, each.cause) for each in local)

    def average_early(self, tracked: Tracked) -> None:
        """For the hooks that read `.grad` before the pass ends."""
        if self.syncing:
            self.average([tracked])
            tracked.remember_grad()
            self._early.append(tracked)

    def average_again(self, chosen: Sequence[Tracked]) -> None:
        """For gradients that turn out to differ between the ranks when they are needed."""
        if not self._has_warned:
            self._has_warned = True
            log.warning("disthooks: %s", _AVERAGED_LATE.format(chosen[0].title))
        for each in chosen:
            each.local = True
        self.average(chosen)

    def before_step(self) -> None:
        """An optimizer steps on some of the parameters, outside a backward pass."""
        if self._forward_is_used:
            self._forward_syncs = None
        self._catch_up_on_buffers()

    def finish(self, backward: int) -> None:
        self.hooks.check()
        syncing, early, self._early = self.syncing, self._early, []
        for each in early:
            each.note_changes()
        if syncing:
            self.average(list(self.tracked.values()))
            _make_equal(early)  # A hook may have written through `.data`, which leaves no trace.
            self._buffers_missed |= self._forward_syncs is None
            copy_all(self.group_name)
        self._open.discard(backward)
        self._parts.pop(backward, None)
        self._forward_is_used, self._kept_local = True, not syncing
        if autograd.running_node() is None:  # Or reentrant checkpointing has nested this pass.
            self._catch_up_on_buffers()
            # Several forward passes under `no_sync` may have their backward passes behind it.
            if syncing or not self._wants_sync():
                self._forward_syncs = None
        if syncing and not self._open:
            self._passes += 1
            self._watch.backward_passed(self.checked)
        if self._missed and not self._open:
            self._report(self._missed)

    def _catch_up_on_buffers(self) -> None:
        missed, self._buffers_missed = self._buffers_missed, False
        if missed and self.buffers and not self.wrapper():
            self.buffers.broadcast()

    def abandon(self, backward: int) -> None:
        self._open.discard(backward)
        self._parts.pop(backward, None)
        self._early.clear()
        for each in self.tracked.values():
            each.forget_pass()

    def _report(self, missed: dict[str, str]) -> None:
        trained = (each for each in self.tracked.values() if each.parameter.grad is not None)
        sizes = {each.name: compat.local_part(each.parameter).nbytes for each in trained}
        causes: Counter[str] = Counter()
        for name, cause in missed.items():
            causes[cause] += sizes.get(name, 0)
        share = causes.total() / max(sum(sizes.values()), 1)
        self._missed = {}
        if (share > 0.5 or REFUSED in causes) and compat.group_named(self.group_name).size() > 1:
            cause = REFUSED if REFUSED in causes else causes.most_common(1)[0][0]
            example = next(name for name in missed if missed[name] == cause)
            self._missed = None
            log.warning(
                "disthooks: %.0f%% of the gradient bytes, such as those of %s, miss the passes. "
                "They are averaged exactly but with no overlap, because %s",
                *(100 * share, example, cause),
            )


class _End:
    """Autograd calls this when a backward pass ends, and drops it uncalled if the pass fails."""

    def __init__(self, replica: Replica, backward: int) -> None:
        self._replica: Replica | None = None
        self._ledger = communicator_for(replica.group_name).ledger
        self._position = self._ledger.next_position()
        self._replica, self._backward = replica, backward

    @compat.without_dynamo
    def __call__(self) -> None:
        assert self._replica
        self._replica.finish(self._backward)
        self._replica = None

    def __del__(self) -> None:
        if self._replica:
            self._replica.abandon(self._backward)
            self._ledger.interrupted |= self._ledger.cursor > self._position


@compat.without_dynamo
def _on_gradient(replica: "weakref.ref[Replica]", name: str, gradient: Tensor | None) -> None:
    if (alive := replica()) and gradient is not None:
        alive.note(name, gradient)


@compat.without_dynamo
def _on_accumulated(parameter: Tensor) -> None:
    if tracked := by_parameter.get(id(parameter)):
        tracked.replica.average_early(tracked)


@functools.cache
def _watch_modules() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    nn.modules.module.register_module_module_registration_hook(_on_module)


def _on_parameter(owner: nn.Module, name: str, parameter: Tensor | None) -> None:
    if parameter is not None and not torch.compiler.is_compiling():
        for replica in _replicas:
            replica.hooks.notice(owner, parameter)


def _on_module(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is None or torch.compiler.is_compiling() or not _replicas:
        return
    if isinstance(owner, nn.parallel.DistributedDataParallel) and name == "module":
        _step_aside(owner, module)
    for parameter in module.parameters():
        _on_parameter(owner, name, parameter)


def _step_aside(ddp: Any, module: nn.Module) -> None:
    ranks = sorted(dist.get_process_group_ranks(ddp.process_group))
    for name, parameter in module.named_parameters():
        tracked = by_parameter.get(id(parameter))
        if tracked and parameter.requires_grad and name not in ddp.parameters_to_ignore:
            ours = compat.group_named(tracked.replica.group_name)
            if ranks == sorted(dist.get_process_group_ranks(ours)):
                tracked.wrapper = tracked.replica.wrapper = weakref.ref(ddp)
                warn_once(
                    "DistributedDataParallel has wrapped a data_parallel model, and averages its "
                    "gradients from now on, outside the graphs. For the passes to see them, leave "
                    "DDP out"
                )


@compat.without_dynamo
def check_gradients(optimizer: torch.optim.Optimizer) -> None:
    """The last chance, for gradients that came by a way with no hook of ours on it."""
    for replica in _replicas:
        if _steps_on(optimizer, replica.hooks.late().values()):
            replica.hooks.check()
        if not replica.has_run and autograd.may_trace_backward():
            ours = (each.parameter for each in replica.tracked.values() if not each.wrapper())
            if _steps_on(optimizer, ours):
                raise RuntimeError(TRACED)
    stepped = (by_parameter.get(id(p)) for group in optimizer.param_groups for p in group["params"])
    by_group = defaultdict(list)
    for tracked in stepped:
        if tracked and not (tracked.wrapper() or tracked.replica.steps_alone()):
            by_group[tracked.replica.group_name].append(tracked)
    for name in sorted(by_group.keys() & compat.groups().values()):
        chosen = sorted(by_group[name], key=lambda each: each.title)
        if any(each.parameter.grad is not None for each in chosen):
            for replica in () if autograd.is_in_backward() else _by_replica(chosen):
                replica.before_step()
            _make_equal(chosen)


def _make_equal(chosen: Sequence[Tracked]) -> None:
    """Averages those gradients that differ between the ranks. All belong to one group."""
    if not chosen or not comparing.has_peers(group_name := chosen[0].replica.group_name):
        return
    local = [each for each in chosen if each.local and each.parameter.grad is not None]
    for replica, own in _by_replica(local).items():
        replica.average_again(own)
    differing = comparing.differing({each.title: each.parameter for each in chosen}, group_name)
    for replica, own in _by_replica(each for each in chosen if each.title in differing).items():
        replica.average_again(own)


def _by_replica(chosen: Iterable[Tracked]) -> dict[Replica, list[Tracked]]:
    found = defaultdict(list)
    for each in chosen:
        found[each.replica].append(each)
    return found


def _steps_on(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> bool:
    chosen = {id(parameter) for parameter in parameters if parameter.grad is not None}
    stepped = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    return bool(chosen) and not chosen.isdisjoint(stepped)
