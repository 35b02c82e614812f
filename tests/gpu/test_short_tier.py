"""Proof on one GPU, in a few minutes: `python -m pytest tests/gpu`. Nothing here skips."""

import copy
import functools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import comms
import disthooks
from comms import compat
from comms.codecs import CODECS, DTYPES, kernels_for
from comms.codecs.cpu import CpuKernels
from tests.codec_cases import assert_same_bits
from tests.helpers import (
    CLUSTERS,
    assert_same_on_all_ranks,
    device,
    on_ranks,
    relative_error,
    what_gpu_tests_lack,
)
from tests.ranks import (
    test_attached_ddp,
    test_attached_fsdp,
    test_hosts,
    test_profile,
    test_sharded,
    test_sharded_state,
    test_transports,
)
from tests.ranks.test_cuda_graphs import on_gpus


@pytest.fixture(autouse=True)
def all_is_there():
    if lacking := what_gpu_tests_lack():
        pytest.fail(lacking, pytrace=False)


def quick_kernels(name, dtype=torch.float32):
    """Fails where the trial on first use fell back to the plain ones."""
    kernels = kernels_for(CODECS[name], torch.empty(1, dtype=dtype, device=device()))
    assert type(kernels).__name__ == "GpuKernels"
    return kernels


@pytest.mark.parametrize("name", CODECS)
def test_the_codecs_give_the_bits_of_the_cpu(name):
    kernels, *_ = (quick_kernels(name, dtype) for dtype in DTYPES)
    assert_same_bits(kernels, CpuKernels(CODECS[name]), device(), longest=600_000)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_a_round_trip_past_2_31_bytes(name, shape=(264_000, 8192)):
    """It takes 16 GiB. Both the values and, for int8, the encoded bytes number more than 2^31."""
    kernels = quick_kernels(name, torch.bfloat16)
    x = torch.randn(shape, dtype=torch.bfloat16, device=device())
    (result,) = kernels.decode([kernels.encode([x])], [x.shape], x.dtype)
    for part, decoded in zip(x.split(4000), result.split(4000), strict=True):
        assert torch.equal(
            kernels.decode([kernels.encode([part])], [part.shape], x.dtype)[0], decoded
        )
    assert relative_error(result[-100:], x[-100:]) < {"int8": 0.008, "int4": 0.135}[name]


@pytest.mark.parametrize("name", CODECS)
def test_the_codecs_replay_in_a_cuda_graph(name):
    kernels = quick_kernels(name)
    tensors = [torch.randn(length, device=device()) for length in (9000, 3, 70_000)]

    def both_hops():
        terms = [kernels.encode(tensors, factor) for factor in (0.25, 0.75)]
        total = kernels.recode(terms, torch.empty_like(terms[0]))
        return kernels.decode([total], [each.shape for each in tensors], torch.float32)

    both_hops()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        recorded = both_hops()
    for _ in range(2):
        for each in tensors:
            each.normal_()
        graph.replay()
        torch.testing.assert_close(recorded, both_hops(), rtol=0, atol=0)


def test_hooked_collectives_replay_in_cuda_graphs():
    on_ranks(on_gpus, min(torch.cuda.device_count(), 2))  # Gloo's work cannot be recorded.


def join_over_nccl():
    """NCCL lets ranks share a GPU if it takes them for separate hosts. They talk over loopback."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("nccl", compat.default_store())
    dist.destroy_process_group()
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    dist.init_process_group("nccl", store=store, rank=rank, world_size=size)


def over_nccl(*programs):
    join_over_nccl()
    with comms.init_comms():
        for program in programs:
            program()


def train_with_int8():
    with comms.init_comms() as world:
        assert world.device == torch.device(device())
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 500), nn.GELU(), nn.Linear(500, 300)).to(world.device)
        reference, replica = copy.deepcopy(model), disthooks.data_parallel(model)
        hooks = disthooks.HookRegistry("default,compress,bucket:max_mb=0.7")
        loss = hooks.compile(lambda x: replica(x).square().mean())
        for x in torch.randn(3, world.size, 8, 300, device=world.device):
            model.zero_grad(), reference.zero_grad()
            with torch.profiler.profile() as profile:
                loss(x[world.rank]).backward()
            reference(x).square().mean().backward()
            for mine, whole in zip(model.parameters(), reference.parameters(), strict=True):
                assert relative_error(mine.grad, whole.grad) < 0.02
                assert_same_on_all_ranks(mine.grad)
        assert any(event.name.startswith("fbgemm::") for event in profile.events())
        quick_kernels("int8")


def train_over_gloo():
    dist.destroy_process_group()
    train_with_int8()


def test_training_where_init_comms_finds_a_shared_gpu(monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    on_ranks(train_over_gloo, 3)


@pytest.mark.parametrize("ranks", [2, 3, *CLUSTERS])
def test_training_over_nccl(ranks):
    on_ranks(over_nccl, ranks, train_with_int8)


def attached_models():
    test_attached_fsdp.beside_stock()
    for each in (test_attached_ddp, test_attached_fsdp):
        each.beside_stock(passes="default,compress:min_kb=0", tolerance=0.03)
    test_attached_fsdp.beside_stock("compress:min_kb=0:phase=forward", tolerance=0.1)


@pytest.mark.parametrize("ranks", [2, "aabb"])
def test_attached_ddp_and_fsdp2_over_nccl(ranks):
    on_ranks(over_nccl, ranks, attached_models)


def sharded_models():
    test_sharded.train(None, "hooks")
    test_sharded.train("checkpoint", "eager")
    test_sharded.saved_bytes(autocast=True)
    test_sharded.same_weights_both_ways()
    test_sharded_state.from_meta(assign=False)


def test_sharded_models_over_nccl():
    on_ranks(over_nccl, 2, sharded_models)


def late_and_profiled(folder):
    os.environ["DISTHOOKS_PROFILE"] = folder
    model = test_profile.model_in("graph", "default,compress:min_kb=0")
    test_profile.train(model, 20, lambda step: time.sleep(0.2 * (dist.get_rank() == 1)))


def test_a_profile_over_nccl(tmp_path):
    on_ranks(over_nccl, 2, functools.partial(late_and_profiled, str(tmp_path)))
    answer = test_profile.answer_in(tmp_path)
    assert list(answer.late) == [1] and answer.mean.codec > 0 and answer.errors()


def test_collectives_over_nccl():
    programs = (test_transports.exact_collectives, test_transports.compressed_collectives)
    on_ranks(over_nccl, 3, *(functools.partial(each, ["same_host"]) for each in programs))


@pytest.mark.parametrize("hosts", CLUSTERS)
def test_the_route_between_hosts_over_nccl(hosts):
    on_ranks(over_nccl, hosts, test_hosts.compressed_collectives, test_hosts.each_byte_leaves_once)


def test_two_ranks_replay_in_cuda_graphs_over_nccl():
    on_ranks(over_nccl, 2, on_gpus)
