"""The warning of a rank that is steadily late, and how warnings are printed."""

import contextlib
import logging.handlers
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from comms.job import state
from comms.text import warn_once
from comms.watch import steps
from tests.attached import Net, attach, batch
from tests.helpers import as_under_run, messages_logged, needs_fbgemm, on_ranks


def warnings_of(job, ranks, *args):
    """All go to rank 0's log."""
    first, *others = on_ranks(_listening, ranks, job, *args)
    assert not any(others)
    return first


def _listening(job, *args):
    with messages_logged() as messages:
        job(*args)
        time.sleep(3.5)  # for the monitors to compare the last steps
    return [each for each in messages if "attached to" not in each]


def replica(style, passes="default", **options):
    if style == "ddp":
        return attach(DistributedDataParallel(Net()), passes, **options)
    return disthooks.HookRegistry(passes, **options).compile(disthooks.data_parallel(Net()))


def train(model, steps, before=lambda step: None, accumulate=1):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(steps):
        before(step)
        for left in reversed(range(accumulate)):
            with model.no_sync() if left else contextlib.nullcontext():
                model(batch(step + left)).backward()
        optimizer.step()
        optimizer.zero_grad()


def _one_is_late(style):
    train(replica(style), 45, lambda step: time.sleep(0.2 * (dist.get_rank() == 2)), accumulate=2)


@pytest.mark.parametrize("style,ranks", [("graph", 3), ("ddp", "aab")])
def test_a_rank_that_is_steadily_late_is_named_once(style, ranks):
    (warning,) = warnings_of(_one_is_late, ranks, style)
    delay = re.search(r"rank 2 is steadily late: other ranks wait about (\d+) ms", warning)[1]
    assert 130 < int(delay) < 270


def _late_before_another_meeting(meeting):
    net = Net()
    if meeting == "buffers":
        net.register_buffer("mean", torch.ones(4))

    def before(step):
        time.sleep(0.15 * (dist.get_rank() == 0))
        if meeting == "script":  # as Hugging Face's Trainer counts its tokens
            dist.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))

    train(attach(DistributedDataParallel(net)), 55, before)


@pytest.mark.parametrize("meeting", ["script", "buffers"])
def test_a_wait_in_a_collective_of_pytorch_counts(meeting):
    (warning,) = warnings_of(_late_before_another_meeting, "aab", meeting)
    assert "rank 0 is steadily late" in warning


def _late_across_groups():
    groups = [dist.new_group(members) for members in ([1, 2], [0, 1])]
    for _ in range(80):
        time.sleep(0.1 * (dist.get_rank() == 2))
        for group in (g for g in groups if isinstance(g, dist.ProcessGroup)):
            comms.all_reduce(torch.ones(8), group=group).sum().item()


def test_a_rank_that_waits_on_another_group_is_not_blamed():
    (warning,) = warnings_of(_late_across_groups, 3)
    assert "rank 2 is steadily late" in warning


def _late_on_groups_that_come_and_go():
    as_under_run()
    optimizer = torch.optim.SGD([torch.zeros(1)], 1)
    for _ in range(20):
        group = dist.new_group()
        for _ in range(5):
            time.sleep(0.06 * (dist.get_rank() == 1))
            dist.all_reduce(torch.ones(8), group=group)
            optimizer.step()
        dist.destroy_process_group(group)


def test_groups_of_the_same_ranks_are_judged_together():
    (warning,) = warnings_of(_late_on_groups_that_come_and_go, 2)
    assert "rank 1 is steadily late" in warning


def _late_beside_fsdp(style):
    """Rank 1 is slow. Its partner waits for it in a collective of DTensor, or in `recv`."""
    as_under_run()
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "mp"))
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.ones(4, 8)
    if style == "tensor":
        parallelize_module(model, mesh["mp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    attach(fully_shard(model, mesh=mesh["dp"]))
    index, group = mesh["mp"].get_local_rank(), mesh["mp"].get_group()
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, 2, loss_fn=nn.functional.mse_loss)
    delay = (0.2 if style == "tensor" else 0.1) * (dist.get_rank() == 1)
    model[0].register_forward_hook(lambda *_: time.sleep(delay))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        if style == "tensor":
            model(x).square().mean().backward()
        else:
            schedule.step(target=x) if index else schedule.step(x)
        optimizer.step()


@pytest.mark.parametrize("style", ["tensor", "pipeline"])
def test_a_healthy_partner_is_not_blamed(style):
    (warning,) = warnings_of(_late_beside_fsdp, 4, style)
    assert "rank 1 is steadily late" in warning


def _warn(texts):
    logging.getLogger("disthooks").addHandler(handler := logging.handlers.BufferingHandler(10))
    state.current()
    dist.barrier()
    for each in texts[dist.get_rank()]:
        warn_once(each)
    dist.barrier()
    state.close(None)
    return [record.getMessage().removeprefix("disthooks: ") for record in handler.buffer]


def test_a_warning_is_printed_once_for_the_job():
    first, second, third = on_ranks(_warn, 3, [["all"], ["all", "two"], ["all", "two", "one"]])
    assert first == ["all"] and sorted(second + third) == ["one", "two"] and "one" in third


def _late_before_many_layers():
    steps.LEAST_DELAY = 0.06  # A layer must be quicker than that, also on a busy machine.
    for _ in range(80):
        time.sleep(0.1 * (dist.get_rank() == 0))
        for _ in range(24):
            comms.all_reduce(torch.ones(8))


def test_a_delay_is_found_among_like_layers_with_no_optimizer():
    (warning,) = warnings_of(_late_before_many_layers, 2)
    assert 70 < int(re.search(r"rank 0 is steadily late: .* about (\d+) ms", warning)[1]) < 130


def _healthy(style):
    jitter, rank = random.Random(dist.get_rank()), dist.get_rank()

    def before(step):
        time.sleep(jitter.uniform(0, 0.06))
        if rank == 0 and step % 10 == 9:  # a checkpoint
            time.sleep(0.4)
        if rank == 1 and step == 30:
            torch.compile(lambda x: x + 1, backend=lambda g, _: time.sleep(3) or g)(torch.ones(2))

    train(replica(style, "default,compress:min_kb=0"), 80, before, accumulate=2)


@needs_fbgemm
@pytest.mark.parametrize("style,ranks", [("graph", "aab"), ("ddp", 3)])
def test_a_healthy_job_hears_nothing(style, ranks):
    assert warnings_of(_healthy, ranks, style) == []
