"""Groups that span hosts. Ranks are told their host, so these need no root."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from comms import compat
from comms.dispatch import eager
from comms.dispatch.communicator import communicator_for
from comms.spec import Spec
from comms.transport.backend import Backend
from tests.helpers import (
    CLUSTERS,
    assert_same_on_all_ranks,
    cpu_only,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    relative_error,
)
from tests.ranks.test_nccl_path import Limits, take_gloo_for_nccl
from tests.ranks.test_stack import assert_trains, mlp
from tests.ranks.test_transports import run

pytestmark = cpu_only
REDUCTIONS = {"sum": torch.sum, "avg": torch.mean, "max": torch.amax, "product": torch.prod}
BOUNDS = {"int8": 0.015, "bf16": 0.004, "int4": 0.25}


def links():
    return communicator_for("0", torch.empty(0).device.type).links


def buckets_of_all_ranks(seed, count):
    """Seeded alike on all ranks, so that each can work out the results by itself."""
    chance, size = random.Random(seed), dist.get_world_size()
    torch.manual_seed(seed)
    for number in range(count):
        longest = 2 if number % 4 == 0 else 15
        lengths = [int(2 ** chance.uniform(0, longest)) - 1 for _ in range(chance.randint(1, 4))]
        yield chance, [torch.randn(size, size * length) for length in lengths]


def expected(everyone, op):
    size, rank = dist.get_world_size(), dist.get_rank()
    totals = [REDUCTIONS[op](each, 0).to(each.dtype) for each in everyone]
    return {
        "all_reduce": totals,
        "reduce_scatter": [total.tensor_split(size)[rank] for total in totals],
        "all_gather": [each.flatten() for each in everyone],
    }


def results_of(kind, everyone, op, chance, **options):
    inputs = [each[dist.get_rank()].clone() for each in everyone]
    donated = chance.getrandbits(len(inputs)) if kind == "all_reduce" else 0
    op = "" if kind == "all_gather" else op
    results = run(kind, inputs, op, route="same_host", donated=donated, **options)
    if kind != "reduce_scatter":
        assert_same_on_all_ranks(torch.cat([*results, results[0].new_zeros(1)]))
    return results


def exact_collectives():
    for chance, everyone in buckets_of_all_ranks(0, 16):
        dtype = chance.choice([torch.float32, torch.float64, torch.bfloat16, torch.int64])
        op = chance.choice([op for op in REDUCTIONS if op != "avg" or dtype.is_floating_point])
        everyone = [each.round().clamp(-2, 2).to(dtype) for each in everyone]
        slack = 4 * torch.finfo(dtype).eps if op == "avg" else 0
        for kind, wanted in expected(everyone, op).items():
            results = results_of(kind, everyone, op, chance)
            torch.testing.assert_close(results, wanted, rtol=0, atol=slack)


def compressed_collectives():
    for codec, bound in BOUNDS.items():
        for chance, everyone in buckets_of_all_ranks(1, 5):
            # If a row spanned two tensors, the smaller would be lost.
            everyone = [each * 1e-12**index for index, each in enumerate(everyone[:3])]
            op = chance.choice(["sum", "avg"])
            for kind, wanted in expected(everyone, op).items():
                results = results_of(kind, everyone, op, chance, codec=codec)
                for result, exact in zip(results, wanted, strict=True):
                    assert result.shape == exact.shape
                    assert len(exact) < 100 or 0 < relative_error(result, exact) < bound
    x = torch.randn(2000)
    x[700] = torch.inf if dist.get_rank() == dist.get_world_size() - 1 else 0
    total = comms.all_reduce(x, codec="int8")
    assert not total[700].isfinite()
    assert total[:512].isfinite().all()


def nothing_is_lost_within_a_host():
    """Each host's huge values cancel out. A codec that saw them would leave nothing else."""
    lanes, x = links().lanes, torch.ones(4096)
    if len(lanes.near) > 1 and lanes.rank in lanes.near[:2]:
        x[::2] += 2**20 * (1 if lanes.rank == lanes.near[0] else -1)
    assert relative_error(comms.all_reduce(x, codec="int8"), torch.full_like(x, lanes.size)) < 0.01


def each_byte_leaves_once():
    world, hosts = comms.init_comms(), len(links().lanes.hosts)
    x = torch.randn(world.size << 14)

    def sent(kind, value, op="", **options):
        before = world.bytes_between_hosts
        run(kind, [value], op, route="same_host", **options)
        dist.all_reduce(total := torch.tensor(world.bytes_between_hosts - before))
        return int(total) / x.nbytes / (hosts - 1)

    for codec, ratio in (("", 1), ("int8", 262 / 1024))[links().nccl :]:
        assert sent("all_reduce", x, "sum", codec=codec) == pytest.approx(2 * ratio, rel=0.01)
        assert sent("reduce_scatter", x, "sum", codec=codec) == pytest.approx(ratio)
        assert sent("all_gather", x[: 1 << 14], codec=codec) == pytest.approx(ratio)


def ranks_wait_where_they_like():
    rank, size = dist.get_rank(), dist.get_world_size()
    values = [torch.full((5000,), float(number)) for number in range(1, 5)]
    started = []
    for x, codec in zip(values, (None, "bf16", "bf16", None), strict=True):
        started.append(eager.call_for(x, "sum", None, codec).start([x]))
        if rank % 2:
            started[-1].result()
    dist.barrier()  # Half of the ranks come here with no result, and half need all of theirs first.
    for x, pending in reversed(list(zip(values, started, strict=True))):
        assert torch.equal(pending.result()[0], size * x)


def transports():
    names = set(compat.groups().values())
    exact_collectives()
    compressed_collectives()
    nothing_is_lost_within_a_host()
    ranks_wait_where_they_like()
    with torch.inference_mode():
        assert comms.all_reduce(torch.ones(3), "avg", codec="bf16").allclose(torch.ones(3), 0.01)
    assert links().hierarchy
    assert set(compat.groups().values()) == names
    assert dist.new_group().group_name == "1"
    each_byte_leaves_once()


@needs_fbgemm
@pytest.mark.parametrize("hosts", [*CLUSTERS, "abbab"])
def test_collectives(hosts):
    on_ranks(transports, hosts)


def as_on_nccl():
    take_gloo_for_nccl()
    comms.all_reduce(torch.ones(9))
    assert "_hierarchy" not in vars(links())  # NCCL keeps what is exact.
    with Limits():
        transports()


@needs_fbgemm
@pytest.mark.parametrize("hosts", CLUSTERS)
def test_collectives_as_on_nccl(hosts):
    on_ranks(as_on_nccl, hosts)


def with_a_fault_on_one_host():
    take_gloo_for_nccl()
    if dist.get_rank() == 2:
        real = Backend.gather_shares
        Backend.gather_shares = lambda wire, run, mine, *rest: real(wire, run, mine * 0, *rest)
    with messages_logged() as warnings:
        assert comms.all_reduce(torch.ones(999), codec="bf16").eq(3).all()
    return links().hierarchy, ["wrong values in a trial" in each for each in warnings]


def test_on_nccl_the_route_is_tried_before_it_is_used():
    assert on_ranks(with_a_fault_on_one_host, "aab") == [(None, [True])] * 3


def unchecked_sum(group):
    """With no vote ahead of it, a thread begins to set up before its peers have come."""
    spec = Spec("all_reduce", group.group_name, group.size(), op="sum", route="same_host")
    return torch.ops.comms.all_reduce([torch.ones(())], str(spec), [], [])[0]


def threads_in_opposite_orders():
    groups = [dist.new_group(), dist.new_group()][:: -1 if dist.get_rank() else 1]
    connect = compat.backend_beside
    late = groups[0] if dist.get_rank() < 2 else None  # So two Gloo groups connect at once.
    compat.backend_beside = lambda g, *rest: time.sleep(g is late) or connect(g, *rest)
    comms.init_comms(timeout=20)
    with ThreadPoolExecutor() as pool:
        totals = []
        for group in groups:
            totals.append(pool.submit(unchecked_sum, group))
            time.sleep(0.5)
    return [float(total.result()) for total in totals]


def test_threads_may_set_up_their_groups_at_once():
    assert on_ranks(threads_in_opposite_orders, "aab", timeout=60) == [[3, 3]] * 3


def groups_and_training():
    world, rank = comms.init_comms({"across": 2, "within": 2}), dist.get_rank()
    three = dist.new_group([0, 1, 3])
    x = torch.tensor(10.0**rank)
    if rank != 2:  # It takes no part, and is not even in our code.
        assert comms.all_reduce(x, group=three) == 1011
    dist.barrier()
    assert comms.all_reduce(x, group=world.group("across")) == [101, 1010][rank % 2]
    before = world.bytes_between_hosts
    assert comms.all_reduce(x, group=world.group("within")) == [11, 1100][rank // 2]
    assert world.bytes_between_hosts == before

    for codec, bound in ((None, 1e-5), ("bf16", 0.005)):
        model = DistributedDataParallel(mlp(), bucket_cap_mb=0.05)
        model.register_comm_hook(*comms.ddp_hook(codec))
        assert_trains(model, lambda x, model=model: model(x).backward(x), bound)
    replica = disthooks.data_parallel(mlp())
    compiled = disthooks.HookRegistry("default,bucket:max_mb=0.05").compile(replica)
    assert_trains(replica, lambda x: compiled(x).backward(x), 1e-5)
    assert links().hierarchy


def test_mesh_groups_and_training():
    on_ranks(groups_and_training, "aabb")


def without_shared_memory():
    if dist.get_rank() == 3:
        os.environ["DISTHOOKS_SAME_HOST"] = "0"
    return float(comms.all_reduce(torch.ones(()))), links().hierarchy


def test_all_hosts_take_the_route_or_none_does():
    assert on_ranks(without_shared_memory, "aabb") == [(4, None)] * 4


def resources_after_each_group():
    world, counts = comms.init_comms(), []
    for _ in range(4):
        comms.all_reduce(torch.ones(4), group=(group := dist.new_group()))
        dist.barrier()
        dist.destroy_process_group(group)
        del group
        memories = Path("/proc/self/maps").read_text().count("memfd:disthooks")
        counts.append((len(os.listdir("/proc/self/task")), memories, world.bytes_between_hosts))
    return counts


def test_destroyed_groups_free_their_links_and_keep_their_count():
    threads, memories, sent = zip(*on_ranks(resources_after_each_group, "aab")[0], strict=True)
    assert threads[-1] < threads[0] + 5  # A group has 9.
    assert memories == (2,) * 4
    assert sent == (64, 128, 192, 256)
