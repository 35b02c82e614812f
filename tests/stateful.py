"""A pass with state, and what it should do, in eager code."""

import copy
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

import disthooks


@dataclass(frozen=True)
class HoldBack(disthooks.Pass):
    """Sends a share of each gradient, which shrinks from step to step, and carries the rest."""

    exact_steps: int = 0

    def apply(self, graph, ctx):
        for part in (each for each in ctx.parts("all_reduce") if each.parameters):
            ctx.warm_up(part, self.exact_steps)
            error = ctx.state(part, "error", scaled=True)
            step = ctx.state(part, "step", 2, shape=(), dtype=torch.int64)
            total = ctx.call(torch.add, part.input, error)
            sent = ctx.call(torch.div, total, step)
            ctx.set_state(error, ctx.call(torch.sub, total, sent))
            ctx.set_state(step, ctx.call(torch.add, step, 1))
            ctx.replace(part, ctx.emit("all_reduce", sent, like=part))


class Reference:
    """A plain copy of a model, whose gradients go through `HoldBack` so many times."""

    def __init__(self, model, times=1, exact_steps=0):
        self.model, self.exact_steps, self.steps = copy.deepcopy(model), exact_steps, 0
        self.errors = [dict.fromkeys(self.model.parameters(), 0) for _ in range(times)]

    def average(self):
        for parameter in self.model.parameters():
            for errors in self.errors if self.steps >= self.exact_steps else ():
                total = parameter.grad + errors[parameter]
                parameter.grad = total / (2 + self.steps - self.exact_steps)
                errors[parameter] = total - parameter.grad
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
        self.steps += 1

    def check(self, model):
        """Compares the gradients, and clears them."""
        for mine, theirs in zip(model.parameters(), self.model.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, theirs.grad)
            mine.grad = theirs.grad = None

    def step_beside(self, compiled, rows=3):
        x = batch(rows)
        compiled(x).sum().backward(), self.model(x).sum().backward()
        self.average()
        self.check(compiled)


def two_layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, bias=False))
    torch.manual_seed(1 + dist.get_rank())  # for the batches
    return model


def batch(rows=3):
    return torch.randn(rows, 4)


def hooked(model, hook=None, **options):
    hooks = disthooks.HookRegistry()
    hooks.register(hook or HoldBack(), **options)
    return hooks.compile(disthooks.data_parallel(model))


def states_of(model):
    """By parameter and name: a state's value, and its loss scale."""
    records = disthooks.PassState(model).state_dict()[f"rank{dist.get_rank()}"]
    return {(each["parameter"], each["name"]): (each["value"], each["scale"]) for each in records}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
