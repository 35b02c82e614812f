"""Connects the states that a backward graph declares with the parameters of each of its runs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from comms.compat import grad_scaler
from comms.dispatch.state_ops import declared
from comms.training.replicas.carried import Carried, Next
from comms.training.replicas.gradient import GradientState, by_parameter


class WarmUp(NamedTuple):
    slot: int
    name: str  # of the state that counts its steps
    steps: int


class GraphStates:
    """The states and the warm-ups of one graph. Each method takes the gradients of a run."""

    def __init__(self, states: Sequence[str], warm_ups: Sequence[WarmUp]) -> None:
        self._states: dict[int, list[str]] = defaultdict(list)
        self._warm_ups: dict[int, list[WarmUp]] = defaultdict(list)
        for text in states:
            self._states[declared(text).slot].append(text)
        for each in warm_ups:
            self._warm_ups[each.slot].append(each)
        if states or warm_ups:
            grad_scaler.on_overflow_check(_settle)

    def claim(self, gradients: Mapping[int, GradientState]) -> None:
        """Raises, before the graph communicates, if a parameter has states that do not fit."""
        for slot, gradient in gradients.items():
            if gradient.carried.values:
                states = list(map(declared, self._states[slot]))
                counters = [each.name for each in self._warm_ups[slot]]
                gradient.carried.claim(gradient.title, states, counters)

    def warming_up(self, gradients: Mapping[int, GradientState]) -> list[int]:
        """The slots that are to stay out of this run. It counts as one of their steps."""
        slots = []
        for slot in filter(gradients.__contains__, self._warm_ups):
            for _, name, steps in self._warm_ups[slot]:
                if (done := gradients[slot].carried.count(name)) < steps:
                    _give(gradients[slot], name, Next(torch.tensor(done + 1, device="cpu")))
                    slots.append(slot)
        return slots

    def readers(self, gradients: Mapping[int, GradientState]) -> dict[str, Callable[[], Tensor]]:
        """For each state that has a value: a function that gives a copy of it."""
        return {
            text: functools.partial(gradients[slot].carried.read, name)
            for slot in filter(gradients.__contains__, self._states)
            for text in self._states[slot]
            if (name := declared(text).name) in gradients[slot].carried.values
        }

    def keep(self, gradients: Mapping[int, GradientState], values: Mapping[str, Tensor]) -> None:
        for text, tensor in values.items():
            state = declared(text)
            _give(gradients[state.slot], state.name, Next(tensor, state.scaled))


def _give(gradient: GradientState, name: str, value: Next) -> None:
    """The backward pass holds the value until it ends, so a pass that fails takes it along."""
    gradient.replica.backward_pass().next_states[gradient.carried][name] = value


def before_step(optimizer: Optimizer) -> None:
    if not grad_scaler.is_stepping(optimizer):
        for carried in _carried_by(optimizer):
            carried.settle_unscaled()


def _settle(scaler: GradScaler, optimizer: Optimizer, skipped: Tensor) -> None:
    scale = grad_scaler.scale_of(scaler).clone()
    for carried in _carried_by(optimizer):
        carried.settle(scaler, scale, skipped)


def _carried_by(optimizer: Optimizer) -> Iterator[Carried]:
    for group in optimizer.param_groups:
        for gradient in filter(None, map(by_parameter.get, map(id, group["params"]))):
            if gradient.carried.values:
                yield gradient.carried
