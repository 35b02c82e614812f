"""The tensors that passes carry from step to step for one parameter.

A graph reads them and gives their next values, which `advance` takes when the backward pass has
ended. A `GradScaler` decides only later whether the step counts, so `settle` may undo that.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from comms.compat import autograd, grad_scaler
from comms.dispatch.state_ops import Declaration
from comms.text import warn_once

_ADVANCED_AGAIN = (
    "the state of a pass has advanced more than once in one step, and the pass has seen the "
    "earlier gradients again. To accumulate, run all backward passes but the last under no_sync"
)
_STUCK = (
    "disthooks: the state {} has kept an infinity or a NaN of an earlier step, so GradScaler would "
    "skip every step from now on. Have the pass let those reach the gradient that it returns"
)


class Value(NamedTuple):
    """A state's value. Its tensors never change, so keeping an earlier one takes no copy."""

    tensor: Tensor
    scale: Tensor | None = None  # the loss scale to which it is proportional


class Next(NamedTuple):
    tensor: Tensor
    scaled: bool = False


class Carried:
    """One parameter's states on this rank, by name."""

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self._unclaimed: set[str] = set()  # loaded, and not yet compared with a graph's
        self._earlier: dict[str, Value] | None = None  # to go back to if the step is skipped
        self._scaled: set[str] = set()  # those that take the scale of the step in progress
        self._advances = 0  # since the last step of an optimizer
        self._scaler: Callable[[], GradScaler | None] = lambda: None  # a weak reference

    def load(self, values: Mapping[str, Value]) -> None:
        self.values, self._unclaimed = dict(values), set(values)
        self._earlier, self._scaled, self._scaler = None, set(), lambda: None

    def claim(self, parameter: str, states: Sequence[Declaration], warm_ups: Sequence[str]) -> None:
        """Raises unless the values fit what a graph declares, and moves them to its device."""
        for state in (each for each in states if each.name in self.values):
            tensor, scale = self.values[state.name]
            has = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            if has != (needs := f"{state.dtype}{state.shape}"):
                raise ValueError(
                    f"the state {state.name} of {parameter} is {has}, but the pass needs {needs}. "
                    "It comes from a checkpoint or from earlier steps, with other options or "
                    "another dtype. Use the same ones, or start anew with PassState(model).clear()"
                )
            if str(tensor.device) != state.device:
                scale = None if scale is None else scale.to(state.device)
                self.values[state.name] = Value(tensor.to(state.device), scale)
        if self._unclaimed:
            self._claim_loaded(parameter, {*(each.name for each in states), *warm_ups})

    def _claim_loaded(self, parameter: str, names: set[str]) -> None:
        unused, new = sorted(self._unclaimed - names), sorted(names - self.values.keys())
        if unused and new:
            raise ValueError(
                f"the checkpoint has the state {', '.join(unused)} for {parameter}, but the passes "
                f"need {', '.join(new)}. Give the passes their old names and options, or load none"
            )
        if unused:
            warn_once(f"no pass uses the state {', '.join(unused)}, which the checkpoint has")
        self._unclaimed = set()

    def read(self, name: str) -> Tensor:
        """A copy of a state, for the present loss scale."""
        tensor, scale = self.values[name]
        if scale is None:
            return tensor.clone()
        return (tensor * (self._present_scale(scale) / scale)).to(tensor.dtype)

    def count(self, name: str) -> int:
        """The value of a counter on the host."""
        return int(self.values[name].tensor) if name in self.values else 0

    def advance(self, following: Mapping[str, Next]) -> None:
        self._advances += 1
        if self._earlier is None and grad_scaler.newest():
            self._earlier = dict(self.values)
        for name, (tensor, scaled) in following.items():
            scale = self.values[name].scale if name in self.values else None
            self.values[name] = Value(tensor, None if scale is None else self._present_scale(scale))
            if scaled:
                self._scaled.add(name)

    def settle(self, scaler: GradScaler, scale: Tensor, skipped: Tensor) -> None:
        """Ends a step that `scaler` has checked. `scale` is a copy of its scale."""
        if (earlier := self._end_step(scaler, scale)) is None:
            return
        for name, new in list(self.values.items()):
            if (old := earlier.get(name)) is new:
                continue
            if old and old.scale is not None and (not skipped.is_cpu or skipped):
                is_stuck = skipped.to(old.tensor.device) & ~old.tensor.isfinite().all()
                autograd.assert_on_device(~is_stuck, _STUCK.format(name))
            if old and (old.scale is None) == (new.scale is None):
                self.values[name] = _either(skipped, old, new)
            elif skipped:  # The host waits for the device here, but only in a state's first step.
                if old:
                    self.values[name] = old
                else:
                    del self.values[name]

    def settle_unscaled(self) -> None:
        """Ends a step in which no scaler has a say."""
        self._end_step(None, None)

    def _end_step(self, scaler: GradScaler | None, scale: Tensor | None) -> dict[str, Value] | None:
        if self._advances > 1:
            warn_once(_ADVANCED_AGAIN)
        self._advances = 0
        if self._scaled:
            if self._scaler() not in (None, scaler):
                warn_once(
                    "the state of a pass was adjusted to the scale of a GradScaler that did not "
                    "take the step, so it was too large or too small in that one step"
                )
            self._scaler = weakref.ref(scaler) if scaler else lambda: None
        for name in self._scaled:
            tensor = self.values[name].tensor
            self.values[name] = Value(tensor, None if scale is None else scale.to(tensor.device))
        earlier, self._earlier, self._scaled = self._earlier, None, set()
        return earlier

    def _present_scale(self, like: Tensor) -> Tensor:
        """After a checkpoint is loaded, no step has shown yet which scaler is this parameter's."""
        if not (scaler := self._scaler() or grad_scaler.newest()):
            return torch.ones_like(like)
        self._scaler = weakref.ref(scaler)
        return grad_scaler.scale_of(scaler).to(like.device, copy=True)


def _either(skipped: Tensor, old: Value, new: Value) -> Value:
    """Chooses on the device, so that the host need not wait for it."""
    skipped = skipped.to(new.tensor.device)
    tensor = torch.where(skipped, old.tensor, new.tensor)
    if old.scale is None or new.scale is None:
        return Value(tensor)
    return Value(tensor, torch.where(skipped, old.scale, new.scale))
