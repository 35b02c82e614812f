"""Wherever a gradient is encoded, the codec knows its rows and columns, and Adam feels little."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from tests.attached import attach
from tests.codec_cases import adam_error_and_bias, lopsided
from tests.helpers import assert_same_on_all_ranks, device, needs_fbgemm, on_ranks, outcomes

pytestmark = needs_fbgemm
SHAPES = {"embedding": (701, 300), "convolution": (100, 24, 3, 3), "bias": (300,)}
ROUTES = ("whole", "sharded", "DDP", "ddp_hook", "FSDP2")
TARGETS = {"int8": (0.04, 0.01), "int4": (0.30, 0.02)}  # the Adam error, and a matrix's bias


class Planted(nn.Module):
    """Its inputs become its gradients."""

    def __init__(self):
        super().__init__()
        for name, shape in SHAPES.items():
            self.register_parameter(name, nn.Parameter(torch.ones(shape)))

    def forward(self, *gradients):
        return sum((getattr(self, n) * g).sum() for n, g in zip(SHAPES, gradients, strict=True))


def gradients_of(rank, step):
    embedding, convolution, bias = (
        lopsided(shape if shape[1:] else (1, *shape), 100 * step + rank).view(shape).to(device())
        for shape in SHAPES.values()
    )
    embedding[100:200], embedding[:, 20:40], bias[::5] = 0, 0, 0
    return embedding, convolution, bias


def on_route(route, codec):
    model, passes = Planted(), f"default,compress:codec={codec}:min_kb=0:phase=backward"
    if route in ("whole", "DDP"):
        model.to(memory_format=torch.channels_last)
    if route in ("whole", "sharded"):
        replica = disthooks.data_parallel(model, shard=route == "sharded")
        return model, disthooks.HookRegistry(passes).compile(replica)
    if route == "FSDP2":
        return model, attach(fully_shard(model), passes)
    if route == "DDP":
        return model, attach(DistributedDataParallel(model), passes)
    (replica := DistributedDataParallel(model)).register_comm_hook(*comms.ddp_hook(codec))
    return model, replica


def errors_on_each_route(codec):
    ranks, steps = range(dist.get_world_size()), range(8)
    exact = [
        [
            torch.stack(each).mean(0)
            for each in zip(*(gradients_of(r, step) for r in ranks), strict=True)
        ]
        for step in steps
    ]
    errors = {}
    for route in ROUTES:
        (model, run), lossy = on_route(route, codec), []
        for step in steps:
            model.zero_grad()
            run(*gradients_of(dist.get_rank(), step)).backward()
            found = [getattr(model, name).grad for name in SHAPES]
            lossy.append([g.full_tensor() if isinstance(g, DTensor) else g.clone() for g in found])
        for ours, theirs in zip(lossy[-1], exact[-1], strict=True):
            assert_same_on_all_ranks(ours)
            assert not ours[theirs == 0].any()
        for index, name in enumerate(SHAPES):
            both = ([each[index] for each in steps] for steps in (lossy, exact))
            errors[route, name] = adam_error_and_bias(*both)
    return errors


@pytest.mark.parametrize(
    "ranks,codec", [(2, "int8"), (3, "int4"), ("aabb", "int4"), ("abcab", "int8")]
)
def test_adam_feels_little_on_any_route(ranks, codec):
    most_error, most_bias = TARGETS[codec]
    for (route, name), (error, bias) in on_ranks(errors_on_each_route, ranks, codec)[0].items():
        assert most_error / 100 < error < most_error, (route, name)  # It was encoded, and well.
        assert abs(bias) < most_bias * (2 if name == "bias" else 1), (route, name)


def _other_rows(how):
    def summed(x):
        return functional.all_reduce(x, "sum", dist.group.WORLD) * 2

    hooks = disthooks.HookRegistry("default,compress:codec=int8:min_kb=0")
    if how == "eager":
        reduce = lambda x: comms.all_reduce(x, codec="int8")  # noqa: E731
    else:
        reduce = hooks.compile(summed, dynamic=how == "symbolic")
    if how != "static":
        reduce(torch.ones(128, 96))  # Equal sizes have been agreed on before.
    reduce(torch.ones((96, 128) if dist.get_rank() == 1 else (128, 96)))


@pytest.mark.parametrize(
    "how,ranks", [("eager", 3), ("eager", "ab"), ("static", 2), ("symbolic", 3)]
)
def test_equal_sizes_in_other_rows_are_a_mismatch(how, ranks):
    for outcome in outcomes(_other_rows, ranks, how):
        assert isinstance(outcome.error, comms.RankMismatchError)
        assert "in rows of 128" in str(outcome.error) and "one shape" in str(outcome.error)
