"""Numbers the steps as a training log would, for the messages about bad gradients."""

import weakref
from dataclasses import dataclass

import torch


@dataclass(slots=True)
class Stretch:
    """The sums between one optimizer's step and the next. Its step is a guess until it ends."""

    step: int
    has_sums: bool = False


class LoggedSteps:
    """A step has each optimizer at most once, so a GAN's two updates are one step."""

    def __init__(self) -> None:
        self._step, self._stretch = 0, Stretch(1)
        self._have_stepped = weakref.WeakSet[torch.optim.Optimizer]()  # in this step
        self._usual = 0  # how many optimizers the step before had

    def add_sum(self) -> Stretch:
        self._stretch.has_sums = True
        return self._stretch

    def after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._stretch.has_sums:
            return
        if optimizer in self._have_stepped or not self._have_stepped:
            self._step, self._usual = self._step + 1, len(self._have_stepped)
            self._have_stepped.clear()
        self._have_stepped.add(optimizer)
        self._stretch.step = self._step
        self._stretch = Stretch(self._step + (len(self._have_stepped) >= self._usual))


def name_step(step: int, sum_number: int, has_optimizer: bool) -> str:
    """A compiled optimizer's steps go unseen, as do updates that a script makes by hand."""
    if has_optimizer or step > 1:
        return f"step {step}"
    return f"sum {sum_number} of its group (no optimizer's step has been seen)"
