"""Helpers for testing passes and distributed code."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.fx import GraphModule

from disthooks import pipeline
from disthooks.compat import inductor, tracing
from disthooks.driver.runner import Runner, Settings
from disthooks.pipeline import Hook
from disthooks.testing import ranks

__all__ = ["apply_passes", "run_ranks"]

T = TypeVar("T")


def run_ranks(
    function: Callable[..., T], world_size: int, *args: Any, timeout: float = 300
) -> list[T]:
    """Call `function(*args)` in `world_size` processes, and return their results by rank.

    Each has a default process group, which `init_comms` adopts: NCCL where there is a GPU for
    every rank, and otherwise Gloo. A rank's exception is raised here, with its traceback. After
    `timeout` seconds the ranks are killed, and a TimeoutError shows where each one was.
    """
    outcomes = ranks.launch(function, world_size, args, timeout)
    if failure := ranks.first_failure(outcomes):
        raise failure
    return [outcome.result for outcome in outcomes]


class Rewrite(NamedTuple):
    before: GraphModule
    after: GraphModule


def apply_passes(
    passes: str | Hook | Sequence[str | Hook], function: Callable[..., Any], *inputs: Any
) -> Rewrite:
    """The inference graph of `function(*inputs)` before and after `passes`. Nothing is run.

    Without a process group, it is traced as rank 0 of a fake world of two.
    """
    steps = pipeline.in_order(
        pipeline.parse(passes if isinstance(passes, str | Sequence) else [passes])
    )
    with contextlib.nullcontext() if dist.is_initialized() else tracing.fake_world(0, 2, {}):
        after = inductor.trace(function, inputs)
        runner = Runner(Settings(tuple(steps), reproduce=False), after.graph, "inference")
        before = GraphModule(after, copy.deepcopy(after.graph))
        runner.stage("pre")
        runner.stage("post")
    after.recompile()
    return Rewrite(before, after)
