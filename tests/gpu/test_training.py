"""Training on ranks that share one GPU."""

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
from disthooks.dump.profile.codec_errors import codec_errors
from tests.gpu.helpers import on_ranks, over_nccl, quick_kernels
from tests.helpers import CLUSTERS, assert_same_on_all_ranks, device, relative_error
from tests.ranks import (
    test_attached_ddp,
    test_attached_fsdp,
    test_kept_changes,
    test_kept_weights,
    test_profile,
    test_sharded,
    test_sharded_mixing,
    test_sharded_no_sync,
    test_sharded_state,
)
from tests.sharded import KEPT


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


def attached_ddp():
    test_attached_ddp.beside_stock(passes="default,compress:min_kb=0", tolerance=0.03)


def attached_fsdp2():
    test_attached_fsdp.beside_stock()
    test_attached_fsdp.beside_stock(passes="default,compress:min_kb=0", tolerance=0.03)
    test_attached_fsdp.beside_stock("compress:min_kb=0:phase=forward", tolerance=0.1)


@pytest.mark.parametrize("ranks", [2, "aabb"])
@pytest.mark.parametrize("program", [attached_ddp, attached_fsdp2])
def test_attached_models_over_nccl(program, ranks):
    on_ranks(over_nccl, ranks, program)


def sharded_and_compiled():
    test_sharded.train(None, "hooks")


def sharded_and_eager():
    test_sharded.train("checkpoint", "eager")
    test_sharded_state.from_meta(assign=False)


def sharded_weights_in_backward():
    test_sharded.saved_bytes(autocast=True)
    test_sharded.same_weights_both_ways()


def kept_and_compiled():
    test_kept_weights.quirky("checkpoint", "hooks")


def kept_and_lossy():
    test_kept_changes.changes("hooks", test_kept_changes.LOSSY)


def withheld_and_mixed():
    test_sharded_no_sync.irregular("hooks", KEPT)
    test_sharded_mixing.uses("eager", KEPT, list(test_sharded_mixing.USES))


@pytest.mark.parametrize(
    "program",
    [
        *(sharded_and_compiled, sharded_and_eager, sharded_weights_in_backward),
        *(kept_and_compiled, kept_and_lossy, withheld_and_mixed),
    ],
)
def test_sharded_models_over_nccl(program):
    on_ranks(over_nccl, 2, program)


def late_and_profiled(folder):
    os.environ["DISTHOOKS_PROFILE"] = folder
    model = test_profile.model_in("graph", "default,compress:min_kb=0")
    test_profile.train(model, 20, lambda step: time.sleep(0.2 * (dist.get_rank() == 1)))


def test_a_profile_over_nccl(tmp_path):
    on_ranks(over_nccl, 2, functools.partial(late_and_profiled, str(tmp_path)))
    answer = test_profile.answer_in(tmp_path)
    assert list(answer.late) == [1] and answer.mean.codec > 0 and codec_errors(answer.profile)
