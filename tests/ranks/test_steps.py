"""A collective may have any number of steps, which all ranks issue in one order."""

import pytest
import torch
import torch.distributed as dist

from comms.dispatch.communicator import communicator_for
from comms.transport.base import then
from tests.helpers import cpu_only, on_ranks
from tests.ranks.test_nccl_path import take_gloo_for_nccl


def start_sums(communicator, x, steps):
    first, later = communicator.links.backend, communicator.links.later_backend

    def again(tensors):
        return later.all_reduce(tensors, "sum", 0, 0)

    outcome = first.all_reduce([x], "sum", 0, 0)
    for _ in range(steps - 1):
        outcome = then(then(outcome, lambda sums: [sums[0] + 1]), again, communicates_on=x.device)
    return communicator.track(outcome)


def overlapping(queued):
    if queued:
        take_gloo_for_nccl()
    communicator, size = communicator_for("0", "cpu"), dist.get_world_size()
    started = [start_sums(communicator, torch.ones(steps), steps) for steps in (4, 1, 3)]
    if dist.get_rank():  # Later steps go on while a rank is in code that is not ours.
        dist.barrier()
    for pending in started[:: -1 if dist.get_rank() else 1]:  # Ranks may wait in any order.
        (result,), expected = pending.result(), size
        for _ in range(len(result) - 1):
            expected = (expected + 1) * size
        assert result.tolist() == [expected] * len(result)
    if not dist.get_rank():
        dist.barrier()


@cpu_only
@pytest.mark.parametrize(("size", "queued"), [(2, False), (3, False), (3, True)])
def test_steps_of_several_collectives(size, queued):
    on_ranks(overlapping, size, queued)
