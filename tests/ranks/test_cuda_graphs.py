"""`mode="reduce-overhead"`. With no GPU, Inductor still cuts the graph as it would for one."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor import scheduler, utils

import comms
import disthooks
from comms.dispatch.bound import BoundSpec
from comms.dispatch.ops import Started
from comms.job import state
from disthooks.compat import capture
from tests.helpers import all_reduce, cpu_only, on_ranks


@torch.library.custom_op("tests::unrecordable", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unrecordable(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


unrecordable.register_fake(torch.empty_like)


def whole(x):
    return all_reduce(x @ x), x @ x.T


def cut(x):
    return all_reduce(x @ x), unrecordable(x @ x.T) @ x


def run_steps(compiled, program, steps=5):
    for value in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((2, 2), float(value + dist.get_rank()))
        torch.testing.assert_close(compiled(x), program(x))


def on_gpus():
    hooks = disthooks.HookRegistry("default,-merge")  # It would drop a lone rank's collectives.
    for program in (whole, cut):
        run_steps(hooks.compile(program, mode="reduce-overhead"), program)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.skipif(not torch.cuda.device_count(), reason="it needs a GPU")
def test_on_gpus():
    on_ranks(on_gpus, min(torch.cuda.device_count(), 2))  # Gloo's work cannot be recorded.


def record_on_the_cpu():
    """Returns a list that gains, for each piece that runs, the `comms` ops in it."""
    pieces, should_partition = [], scheduler.Scheduler.should_partition

    def as_for_a_gpu(self, node, *args, **kwargs):
        with mock.patch.object(type(node), "is_gpu", lambda node: True):
            return should_partition(self, node, *args, **kwargs)

    def record(piece, metadata):
        runs = 0

        def run(arguments):
            nonlocal runs
            runs += 1
            with torch.profiler.profile() as profile, mock.patch.object(*_bookkeeping(runs > 2)):
                results = piece(arguments)
            assert not state.current().attachment(Started).items, (
                "the recording ends with a collective under way"
            )
            pieces.append({e.name[7:] for e in profile.events() if e.name.startswith("comms::")})
            return results

        return run

    scheduler.Scheduler.should_partition = as_for_a_gpu
    capture.records = lambda device: True
    utils.set_customized_partition_wrappers(record)
    return pieces


def _bookkeeping(replaying):
    """A replay moves the data, and runs none of our Python."""

    def bare(bound, inputs, splits):
        return bound.communicator.links.backend.all_reduce(inputs, bound.spec.op, 0, 0)

    return BoundSpec, "start", bare if replaying else BoundSpec.start


def pieces_of(program):
    pieces = record_on_the_cpu()
    run_steps(disthooks.HookRegistry().compile(program), program)
    assert not state.current().verdict
    return pieces


@cpu_only
@pytest.mark.parametrize(
    ("program", "pieces"), [(whole, [{"all_reduce", "wait"}]), (cut, [{"all_reduce"}, set()])]
)
def test_no_collective_spans_two_recordings(program, pieces):
    assert on_ranks(pieces_of, 2, program) == [pieces * 5] * 2


def part_while_replaying():
    record_on_the_cpu()
    hooks, x = disthooks.HookRegistry(), torch.ones(2, 2)
    total = hooks.compile(lambda x: all_reduce(x @ x))
    peak = hooks.compile(lambda x: all_reduce(x @ x, "max"))
    for _ in range(3):
        total(x), peak(x)
    with pytest.raises((comms.RankMismatchError, comms.PeerError)) as caught:
        peak(x) if dist.get_rank() else total(x)
        for _ in range(20000):
            total(x)
    return type(caught.value)


@cpu_only
def test_a_replay_still_raises_a_mismatch():
    assert on_ranks(part_while_replaying, 2) == [comms.RankMismatchError] * 2
