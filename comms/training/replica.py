"""Sees to it that every gradient of a data_parallel model ends up averaged, once.

A hooked backward graph averages the gradients that it computes; see `averaging`. Any other gradient
(from eager code, under `no_sync`, or from a use outside the model) is averaged when the backward
pass ends, or on arrival if an optimizer steps inside that pass.
"""

import contextlib
import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from comms import compat
from comms.compat import autograd
from comms.dispatch.communicator import communicator_for
from comms.text import log, warn_once
from comms.training.drift import WeightWatch
from comms.training.leftovers import Leftovers
from comms.training.parameter import REFUSED, Tracked
from comms.training.parameter_hooks import ParameterHooks

TRACED = (
    "data_parallel needs autograd to run the backward pass, but it was traced into a graph: turn "
    "off Dynamo's compiled_autograd and trace_autograd_ops"
)
_replicas: "weakref.WeakSet[Replica]" = weakref.WeakSet()
by_parameter: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()  # by id


class Replica:
    """One model's parameters on this rank. The model's `no_sync` keeps it alive."""

    def __init__(self, model: nn.Module, group: dist.ProcessGroup) -> None:
        self.group_name: str = group.group_name
        self.has_run = False  # whether it has seen a backward pass
        self._passes = 0  # backward passes that have averaged
        self._settings = vars(model)
        for parameter in model.parameters():
            if earlier := by_parameter.get(id(parameter)):
                earlier.replica.release(earlier.name)
        self.hooks = ParameterHooks(model, functools.partial(_on_gradient, weakref.ref(self)))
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
        _watch_modules_and_optimizers()

    @property
    def syncing(self) -> bool:
        return bool(self._settings.get("require_backward_grad_sync", True))

    @property
    def era(self) -> tuple[int, int]:
        """A refusal holds for one era, as its cause may pass. They grow from 1 step to 128."""
        return min(self._passes + 1, 128).bit_length(), (self._passes + 1) // 128

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Keep gradients local. The next backward outside this block averages them all."""
        syncing, self._settings["require_backward_grad_sync"] = self.syncing, False
        try:
            yield
        finally:
            self._settings["require_backward_grad_sync"] = syncing

    def __reduce__(self) -> Any:
        """A copy or a pickle of the model is a plain model, whose gradients stay local anyway."""
        return functools.partial, (contextlib.nullcontext,)

    def release(self, name: str) -> None:
        """A later `data_parallel` takes the parameter over."""
        del self.tracked[name]
        self.hooks.release(name)

    def enter(self) -> int:
        """Identifies the running backward pass, and has `_finish` follow it."""
        if (backward := autograd.backward_id()) < 0:
            raise RuntimeError(TRACED)
        self.has_run = True
        if backward not in self._open:
            autograd.after_backward(_End(self, backward))
            self._open.add(backward)
        return backward

    def note(self, name: str, gradient: Tensor) -> Tensor | None:
        """The hook of a parameter."""
        tracked = self.tracked[name]
        traced = autograd.backward_id() < 0
        if tracked.wrapper() or not (traced or autograd.is_accumulating()):
            return None
        backward = self.enter()
        if gradient.is_sparse:
            raise TypeError(f"data_parallel cannot average the sparse gradient of {name}")
        if autograd.gradient_is_read_at_once(tracked.parameter):
            autograd.keep_accumulation_hook_first(tracked.parameter, _on_accumulated)
        return tracked.arrive(gradient, backward)

    def average(self, chosen: Sequence[Tracked]) -> None:
        if not (self.syncing and (local := [each for each in chosen if each.local])):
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
        self.average([tracked])
        tracked.remember_grad()
        self._early.append(tracked)

    def finish(self, backward: int) -> None:
        self.hooks.check()
        for each in self._early:
            each.note_changes()
        self._early.clear()
        self.average(list(self.tracked.values()))
        self._open.discard(backward)
        if self.syncing and not self._open:
            self._passes += 1
            self._watch.backward_passed(self.checked)
        if self._missed and not self._open:
            self._report(self._missed)

    def abandon(self, backward: int) -> None:
        self._open.discard(backward)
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
def _on_gradient(
    replica: "weakref.ref[Replica]", name: str, gradient: Tensor | None
) -> Tensor | None:
    alive = replica()
    return alive.note(name, gradient) if alive and gradient is not None else None


@compat.without_dynamo
def _on_accumulated(parameter: Tensor) -> None:
    if tracked := by_parameter.get(id(parameter)):
        tracked.replica.average_early(tracked)


@functools.cache
def _watch_modules_and_optimizers() -> None:
    nn.modules.module.register_module_parameter_registration_hook(_on_parameter)
    nn.modules.module.register_module_module_registration_hook(_on_module)
    register_optimizer_step_pre_hook(_on_step)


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
                tracked.wrapper = weakref.ref(ddp)
                warn_once(
                    "DistributedDataParallel has wrapped a data_parallel model, and averages its "
                    "gradients from now on, outside the graphs. For the passes to see them, leave "
                    "DDP out"
                )


def _on_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    """The last chance, for gradients that came by a way with no hook of ours on it."""
    if torch.compiler.is_compiling():
        return
    for replica in _replicas:
        if _steps_on(optimizer, replica.hooks.late().values()):
            replica.hooks.check()
        if not replica.has_run and autograd.may_trace_backward():
            ours = (each.parameter for each in replica.tracked.values() if not each.wrapper())
            if _steps_on(optimizer, ours):
                raise RuntimeError(TRACED)


def _steps_on(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> bool:
    chosen = {id(parameter) for parameter in parameters if parameter.grad is not None}
    stepped = (id(parameter) for group in optimizer.param_groups for parameter in group["params"])
    return bool(chosen) and not chosen.isdisjoint(stepped)
