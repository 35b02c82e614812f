"""The warning of replicas whose weights have drifted apart."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate as replicate_with_ddp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import disthooks
from comms import compat
from comms.agreement import monitor
from comms.watch import drift
from tests.attached import Net, attach
from tests.helpers import as_under_run, cpu_only, messages_logged, on_ranks
from tests.ranks.test_nccl_path import take_gloo_for_nccl
from tests.ranks.test_warnings import replica, train, warnings_of


def _one_value_changes(style, name, check_ranks):
    model = replica(style, check_ranks=check_ranks)
    weight = next(p for n, p in model.named_parameters() if n.endswith(name))

    def before(step):
        if step == 5 and dist.get_rank() == 1:
            weight.data.view(-1)[-1] += 1e-3

    train(model, 100, before)


@pytest.mark.parametrize("style,name", [("graph", "blocks.1.norm.bias"), ("ddp", "embed.weight")])
def test_one_changed_value_is_named_once(style, name):
    (warning,) = warnings_of(_one_value_changes, 3, style, name, True)
    assert f"{name} on rank 1 differs from that on ranks 0, 2" in warning


def test_two_ranks_cannot_tell_which_is_odd():
    (warning,) = warnings_of(_one_value_changes, 2, "ddp", "0.tiny", True)
    assert "blocks.0.tiny differs among ranks 0-1" in warning


@pytest.mark.parametrize("style", ["graph", "ddp"])
def test_ranks_that_are_not_checked_may_drift(style):
    assert warnings_of(_one_value_changes, 2, style, "embed.weight", False) == []


def _rightly_different():
    """A rank that has joined falls behind, and DDP is told to leave one parameter alone."""
    net = Net()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["blocks.0.tiny"])
    net.blocks[0].tiny.data += dist.get_rank()
    model = attach(DistributedDataParallel(net))
    with model.join():
        train(model, 70 + 20 * dist.get_rank())
    train(model, 20)  # with new optimizers, from the last rank's weights


def test_weights_that_are_meant_to_differ_raise_no_warning():
    assert [w for w in warnings_of(_rightly_different, 3) if "drifted" in w] == []


def _replicas(style):
    """A model, and a function that turns the averaging of its gradients on or off."""
    monitor.TICK = 0.1
    take_gloo_for_nccl() if style.startswith("nccl") else None
    as_under_run()
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    if style == "hsdp":
        mesh = dist.init_device_mesh("cpu", (3, 2), mesh_dim_names=("replica", "shard"))
        model = attach(fully_shard(net, mesh=mesh))
        return model, model.set_requires_gradient_sync
    if style == "replicate":
        replicate_with_ddp(net)(torch.ones(8)).sum().backward()
        return attach(net), net.set_requires_gradient_sync
    model = disthooks.data_parallel(net) if style == "ours" else DistributedDataParallel(net)
    if style.endswith("fp16"):
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif style.endswith("post-local"):
        local = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2)
        model.register_comm_hook(local, post_localSGD_hook.post_localSGD_hook)
    model = model if style == "ours" else attach(model)
    return model, lambda syncs: setattr(model, "require_backward_grad_sync", syncs)


def _drift_heard(style, changes_on, syncs_every=1, first_request_fails=False):
    """With a `syncs_every` of 0, only the first steps are local."""
    if first_request_fails:
        explain, drift._explain = drift._explain, lambda *_: setattr(drift, "_explain", explain)
        drift._PATIENCE = 3
    with messages_logged() as messages:
        model, set_syncing = _replicas(style)
        optimizer, weight = torch.optim.SGD(model.parameters(), 0.01), [*model.parameters()][2]
        if style == "hsdp":
            get_optimizer_state_dict(model, optimizer)  # It steps, with a learning rate of 0.
        torch.manual_seed(dist.get_rank())
        for step in range(100 + 300 * first_request_fails):
            set_syncing(step % syncs_every == 0 if syncs_every else step > 10)
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 3 and dist.get_rank() == changes_on:
                compat.local_part(weight).data += 1
            time.sleep(0.01)
        time.sleep(1.5)
    return [each for each in messages if "drifted" in each or "failed" in each]


@cpu_only
@pytest.mark.parametrize("style", ["nccl", "nccl fp16", "replicate", "hsdp"])
def test_all_kinds_of_replicas_are_compared(style):
    ranks, others = ("aabbcc", "3, 5") if style == "hsdp" else (3, "0, 2")
    (warning,), *_ = on_ranks(_drift_heard, ranks, style, 1)
    assert f"1.weight on rank 1 differs from that on ranks {others}" in warning


@cpu_only
@pytest.mark.parametrize(
    ("style", "syncs_every"),
    [
        ("nccl", 1),
        ("hsdp", 1),
        ("nccl", 2),
        ("gloo", 2),
        ("ours", 2),
        ("gloo", 0),
        ("nccl post-local", 1),
    ],
)
def test_equal_replicas_and_local_sgd_raise_no_warning(style, syncs_every):
    assert not any(on_ranks(_drift_heard, 6 if style == "hsdp" else 2, style, None, syncs_every))


@cpu_only
def test_a_request_that_settles_nothing_is_not_the_last():
    assert len(on_ranks(_drift_heard, 2, "gloo", 1, 1, True)[0]) == 1
