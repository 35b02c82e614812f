"""`hooks.attach` on FSDP2, beside the same model without it."""

import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import comms
from disthooks.compat.wrappers import ShardSet, shard_sets
from tests.attached import (
    Net,
    announced,
    assert_alike,
    attach,
    batch,
    calls_made,
    codecs_by_name,
    errors,
    train,
)
from tests.helpers import cpu_only, messages_logged, needs_fbgemm, on_ranks, outcomes, started
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only
LOSSY = "default,compress:min_kb=0"


def sharded(prepare=lambda model: None, then=lambda model: None, **options):
    options.setdefault(
        "mesh", init_device_mesh(torch.empty(0).device.type, (dist.get_world_size(),))
    )
    prepare(model := Net())
    for block in model.blocks:
        fully_shard(block, **options)
    then(fully_shard(model, **options))
    return model


def beside_stock(passes="default", tolerance=2e-6, run=train, stock=None, **options):
    before = started()
    ours, stock = run(attach(sharded(**options), passes)), stock or run(sharded(**options))
    assert_alike(ours, stock, tolerance)
    assert started() > before
    return ours, stock


def accumulate(model, number):
    for last in (False, True):
        model.set_requires_gradient_sync(last)
        model(batch(number + 10 * last), spare=not last).backward()


def freeze(model):
    model.blocks[0].requires_grad_(False)
    model.blocks[1].up.requires_grad_(False)


def recompute(model):
    model.blocks[1] = checkpoint_wrapper(model.blocks[1])


def prefetch(model):
    model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
    model._set_unshard_async_op(True)


def options_of_fsdp():
    def now_and_then(model, number):
        model(batch(number), number == 1).backward()

    def compare(run=train, least=2e-6, **options):
        stock = run(sharded(**options))
        for passes, tolerance in (("default", least), ("default,-same_host", least), (LOSSY, 0.03)):
            beside_stock(passes, tolerance, run, stock, **options)

    compare()
    compare(prepare=freeze)
    compare(prepare=recompute, reshard_after_forward=False)
    compare(then=prefetch)
    compare(lambda model: train(model, accumulate))
    compare(lambda model: train(model, now_and_then))
    compare(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for dtype in (torch.bfloat16, torch.float16):
        compare(least=0.03, mp_policy=MixedPrecisionPolicy(dtype))


@needs_fbgemm
@pytest.mark.parametrize("ranks", [2, 3, "aab"])
def test_fsdps_options_give_stocks_gradients(ranks):
    on_ranks(options_of_fsdp, ranks)


def meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def split(model):
        for block in model.blocks:
            parallelize_module(
                block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )

    def alike_in_pairs(model):
        return train(model, lambda model, _: model(batch(0) * 0 + dist.get_rank() // 2).backward())

    def by_columns(parameter):
        return Shard(1) if parameter.shape == (67, 250) else None

    for passes, tolerance in (("default", 2e-6), (LOSSY, 0.03)):
        with messages_logged() as said:
            beside_stock(passes, tolerance, mesh=mesh)
        assert len(said) == (dist.get_rank() == 0)
        assert all("between replicas its gradients travel" in line for line in said)
        beside_stock(passes, tolerance, alike_in_pairs, mesh=mesh["outer"], prepare=split)
        beside_stock(passes, tolerance, reshard_after_forward=2)
        beside_stock(passes, tolerance, mesh=mesh["inner"], shard_placement_fn=by_columns)


@needs_fbgemm
def test_hsdp_tensor_parallel_and_other_placements():
    on_ranks(meshes, 4)


def replicas(shape):
    """The codec is asked for between the replicas alone, and `exclude` reaches it there."""
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard"))
    passes = f"{LOSSY}:exclude=norm:group={mesh.get_group('replica').group_name}"
    runs = [beside_stock(passes, 0.03, mesh=mesh, run=lambda model: train(model, accumulate))]
    assert not any(codecs_by_name("reduce_scatter").values())
    if shape[1] == 1 and hasattr(replicate_with_fsdp, "ReplicateModule"):
        replicated = lambda: replicate_with_fsdp.replicate(Net(), mesh=mesh["replica"])  # noqa: E731
        runs.append((train(attach(replicated(), passes)), train(replicated())))
    for ours, stock in runs:
        for (_, name), error in errors(ours, stock).items():
            assert error < 0.03 and (error > 1e-5) == ("norm" not in name), name


@needs_fbgemm
@pytest.mark.parametrize(("ranks", "shape"), [("aabb", (2, 2)), ("aab", (3, 1))])
def test_a_codec_reaches_the_all_reduce_between_replicas(ranks, shape):
    on_ranks(replicas, ranks, shape)


def sums():
    """In bfloat16, 256 + 1 + 1 is 256."""

    class Scale(torch.nn.Linear):
        def forward(self, x):
            return (self.weight * x).sum()

    for passes in ("default", ""):
        for factor in (1, 4):
            model = fully_shard(
                Scale(3, 3, bias=False), mp_policy=MixedPrecisionPolicy(torch.bfloat16)
            )
            model.set_gradient_divide_factor(factor)
            attach(model, passes)(torch.tensor(1.0 if dist.get_rank() else 256.0)).backward()
            assert model.weight.grad.to_local().unique().tolist() == [258 / factor]


def test_it_sums_in_fp32_and_keeps_a_divide_factor():
    on_ranks(sums, 3)


def steady_step():
    model = attach(sharded(lambda model: [block.compile() for block in model.blocks]))
    assert_alike(train(model), train(sharded()), 1e-4)
    with calls_made() as calls:
        model(batch(0)).backward()
    assert sorted(calls) == ["comms::all_gather"] * 5 + ["comms::reduce_scatter"] * 3


def test_on_one_host_no_gloo_call_is_left():
    on_ranks(steady_step, 2)


def pipeline_options():
    ours, stock = beside_stock(f"{LOSSY}:exclude=norm|head", 0.03)
    codecs = codecs_by_name("reduce_scatter")
    assert {name for name, codec in codecs.items() if not codec} == {
        "embed.weight",
        *(f"blocks.{n}.norm.{name}" for n in (0, 1) for name in ("weight", "bias")),
    }
    for (_, name), error in errors(ours, stock).items():
        assert (error > 1e-5) == bool(codecs[name]), name
    assert set(codecs_by_name("all_gather").values()) == {""}

    model, seen = attach(sharded(), f"{LOSSY}:phase=forward:exclude=norm"), []
    block = model.blocks[0]
    block.up.register_forward_hook(lambda up, *_: seen.append(up.weight.clone()))
    block.up.register_full_backward_pre_hook(lambda up, _: seen.append(up.weight.clone()))
    assert_alike(train(model), stock, 0.05)
    assert torch.equal(seen[0], seen[1])
    assert 0 < (seen[0] - block.up.weight.full_tensor()).abs().max() < 1e-3
    assert set(codecs_by_name("reduce_scatter").values()) == {""}
    assert codecs_by_name("all_gather")["blocks.0.norm.weight"] == ""
    beside_stock(f"{LOSSY}:phase=forward:exclude=tiny", 0.05)  # One weight of each block is exact.


@needs_fbgemm
@pytest.mark.parametrize("ranks", [2, 3, "aabb"])
def test_the_pipelines_options_reach_it(ranks):
    on_ranks(pipeline_options, ranks)


def gather_ahead(signal):
    model = attach(sharded())
    train(model, steps=1)
    while dist.get_rank() and not signal.exists():
        time.sleep(0.01)
    state = model.blocks[0]._get_fsdp_state()._fsdp_param_group
    state.unshard(async_op=False)  # as a prefetch does
    signal.touch()  # Rank 0 gets here only if it did not wait for rank 1.
    state.wait_for_unshard()
    assert torch.equal(model.blocks[0].up.weight, Net().blocks[0].up.weight)


def test_a_prefetch_between_hosts_does_not_wait(tmp_path):
    on_ranks(gather_ahead, "ab", tmp_path / "signal", timeout=60)


def checkpoints(folder):
    def make(wrap):
        model = wrap(sharded())
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        train(model, steps=1)
        optimizer.step()
        return {name: p.full_tensor().detach() for name, p in model.named_parameters()}

    step(*(ours := make(attach)))
    dcp.save(dict(enumerate_states(ours)), checkpoint_id=folder)
    expected = step(*ours)
    for wrap in (attach, lambda model: model):
        dcp.load(loaded := dict(enumerate_states(other := make(wrap))), checkpoint_id=folder)
        set_state_dict(*other, **loaded)
        assert_alike(step(*other), expected, 1e-4)


def enumerate_states(both):
    return zip(("model_state_dict", "optim_state_dict"), get_state_dict(*both), strict=True)


def test_checkpoints_move_between_attached_and_stock(tmp_path):
    on_ranks(checkpoints, 2, tmp_path)


class OwnGather(DefaultAllGather):
    calls = 0

    def __call__(self, *args, **kwargs):
        OwnGather.calls += 1
        return super().__call__(*args, **kwargs)


def stepping_aside():
    with messages_logged() as said:
        beside_stock(then=lambda model: model.blocks[0].set_custom_all_gather(OwnGather()))
    assert OwnGather.calls == 2 * 3 * 2
    assert "blocks.0.tiny" not in codecs_by_name("reduce_scatter")
    return said


def test_a_part_with_its_own_collectives_is_left_alone():
    (line,), others = on_ranks(stepping_aside, 2)
    assert line.startswith("disthooks: attached to FSDP2(Net): its gradients travel exactly")
    assert line.endswith("Left 1 of its 3 parts alone: it has collectives of its own")
    assert not others


def as_on_nccl():
    take_gloo_for_nccl()
    model = attach(sharded())
    assert_alike(train(model), train(sharded()))
    with calls_made() as calls:
        model(batch(0)).backward()
    assert calls
    assert all(name.startswith("gloo:") for name in calls)
    assert len(announced()) == 4 * 8
    both = "default,compress:codec=bf16:min_kb=0:phase=forward,compress:codec=bf16:min_kb=0"
    beside_stock(both, 0.03)
    beside_stock(both, 0.03, then=prefetch)


def test_on_nccl_an_exact_collective_is_only_checked():
    on_ranks(as_on_nccl, 3)


def other_parameters():
    """Both ranks leave out a bias of 67 values, so stock FSDP2 would add up the wrong ones."""
    model = Net()
    (model.blocks[0].down.bias if dist.get_rank() else model.blocks[0].tiny).requires_grad_(False)
    train(attach(fully_shard(model)))


def test_ranks_with_other_gradients_get_an_error():
    for outcome in outcomes(other_parameters, 2):
        assert isinstance(outcome.error, comms.RankMismatchError)
        assert re.search(r"of blocks.0.tiny  attached.py:\d+, in FSDP2", str(outcome.error))


def attaching_fails_half_way():
    model, shapes = sharded(), ShardSet.shard_shapes
    answers = [*map(shapes, shard_sets(model))]
    if dist.get_rank() == 1:
        answers[-1] = OSError("no")
    with (
        messages_logged() as said,
        mock.patch.object(ShardSet, "shard_shapes", side_effect=answers),
    ):
        attach(model)
    assert_alike(train(model), train(sharded()), 0)
    assert not started()
    if dist.get_rank() == 1:
        assert said == ["disthooks: left FSDP2(Net) alone: attaching it failed with OSError('no')"]
        assert not any("unshard" in vars(each.stock) for each in shard_sets(model))


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_if_one_rank_fails_to_attach_all_go_on_with_stock(ranks):
    on_ranks(attaching_fails_half_way, ranks)


def swapping(what):
    odd = dist.get_rank() == 1
    models = [attach(sharded()) for _ in range(2)]
    if odd and what == "blocks":
        models[0].blocks = models[0].blocks[::-1]
    models[odd and what == "models"](batch(0))


@pytest.mark.parametrize(
    ("what", "ranks", "words"),
    [("models", "aab", "(FSDP2 model 2)"), ("blocks", 2, "of blocks.1.up.weight")],
)
def test_identical_models_and_blocks_are_told_apart(what, ranks, words):
    for outcome in outcomes(swapping, ranks, what):
        assert isinstance(outcome.error, comms.RankMismatchError)
        assert words in str(outcome.error)
