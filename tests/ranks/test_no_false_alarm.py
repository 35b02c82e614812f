"""Ranks that differ only locally, or that start again, get no error."""

import ctypes
import inspect

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    cache_hits,
    cpu_only,
    on_ranks,
    torchrun,
)
from tests.ranks.sums import are_right, broken_in_two, inputs, two_sums


def local_differences(passes):
    rank, size = dist.get_rank(), dist.get_world_size()
    hooks = disthooks.HookRegistry(passes)
    a, b = inputs()

    def program(a, b, local):
        for _ in range(rank):
            local = local @ a
        if rank == 1:
            torch._dynamo.graph_break()
        return *two_sums(a, b), local

    compiled = hooks.compile(program)
    for step in range(4):
        # Rank 0 recompiles alone at step 2, and then once more with a symbolic size.
        local = torch.ones(2 + rank + (step if rank == 0 and step > 1 else 0), 4)
        assert are_right(compiled(a, b, local)[:2])
        dist.all_reduce(torch.ones(3))
        assert comms.all_reduce(torch.ones(1 + step))[0] == size
        if rank == 0:
            hooks.compile(lambda x: x @ x)(a)
    sent = [rank + to for to in range(size)]
    assert len(hooks.compile(lambda x: all_to_all(x, sent, sent))(torch.ones(sum(sent), 2))) == sum(
        sent
    )
    if "default" not in passes:
        assert are_right(hooks.compile(broken_in_two if rank == 1 else two_sums)(a, b))


@pytest.mark.parametrize("passes", ["default", "overlap"])
def test_local_differences_raise_no_alarm(passes):
    on_ranks(local_differences, 3, passes)


def reordered_group():
    group = dist.new_group([2, 0, 1], sort_ranks=False)
    me, sent = group.rank(), [1, 2, 3]
    step = disthooks.HookRegistry().compile(
        lambda x: all_to_all(x, [me + 1] * 3, sent, group.group_name)
    )
    assert step(torch.full((6,), me)).tolist() == sorted([0, 1, 2] * (me + 1))


@pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="old torch"
)
def test_a_group_whose_ranks_are_not_sorted():
    on_ranks(reordered_group, 3)


def slow_or_cold(cold_rank):
    hooks = disthooks.HookRegistry()

    @hooks.register(cache_key="sleeps")
    def slow(graph, ctx):
        if ctx.rank == 1:  # Holding the GIL, so that not even its monitor shows a sign of life.
            ctypes.PyDLL(None).sleep(7)

    if dist.get_rank() == cold_rank:
        torch.compiler.config.cache_key_tag += "-cold"
    assert are_right(hooks.compile(two_sums)(*inputs()))
    return cache_hits()


def test_one_rank_slow_and_cold_while_the_other_is_warm():
    assert on_ranks(slow_or_cold, 2, None) == [0, 0]
    assert on_ranks(slow_or_cold, 2, 1) == [1, 0]


def mesh_with_different_programs():
    world = comms.init_comms({"dp": 2, "tp": -1})
    dp, tp = (world.group(name).group_name for name in ("dp", "tp"))

    def program(a, b):
        if world.rank < 2:
            a = all_reduce(all_reduce(a, group=tp), "max", tp)
        else:
            a = all_gather(a, 2, tp)[:4]
        return all_reduce(a, group=dp), all_reduce(b, group=dp), all_reduce(b)

    return [float(x[0, 0]) for x in disthooks.HookRegistry().compile(program)(*inputs())]


def test_groups_of_a_mesh_run_different_programs():
    assert on_ranks(mesh_with_different_programs, 4) == [[3, 200, 400]] * 4


def new_group_again():
    hooks = disthooks.HookRegistry()
    backend = "nccl" if "nccl" in dist.get_backend() else "gloo"
    for op, total in (("sum", 2), ("max", 1)):
        with comms.init_comms(backend=backend):
            assert hooks.compile(lambda x, op=op: all_reduce(x, op))(torch.ones(2))[0] == total
        dist.destroy_process_group() if dist.is_initialized() else None
    with comms.init_comms(backend=backend):
        compiled = hooks.compile(two_sums)
        assert are_right(compiled(*inputs()))
    with comms.init_comms(backend=backend):
        assert are_right(compiled(*inputs()))


def test_a_new_world_on_a_store_with_old_keys():
    on_ranks(new_group_again, 2)


RESTARTING = """
import os, torch, torch.distributed as dist, comms
world = comms.init_comms()
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
# The first attempt leaves a mismatch in the store.
total = comms.all_reduce(torch.ones(2), "max" if first and world.rank else "sum")
print("total", total[0].item(), flush=True)
"""


@cpu_only
def test_a_torchrun_restart(tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTING)
    result = torchrun(2, "--max-restarts", 1, script)
    assert "RankMismatchError" in result.stderr
    assert result.stdout.count("2.0") == 2
