"""data_parallel(shard=True, reshard_after_forward=False) against one process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.checkpoint.state_dict import set_state_dict

import comms
import disthooks
from tests.helpers import (
    cpu_only,
    graphs_compiled,
    on_ranks,
    relative_error,
)
from tests.ranks import test_sharded, test_sharded_state
from tests.ranks.test_models import error_of_three_steps, gpt2, llama, loss
from tests.sharded import (
    KEPT,
    Block,
    batches,
    flat,
    pair,
    running,
    sent_by,
    stack,
    step_both,
)

pytestmark = pytest.mark.usefixtures("shared_graphs")


def quirky(quirk, how):
    model, reference = pair(lambda: test_sharded.Quirky(quirk), **KEPT)
    run, optimizers = running(how, model), [test_sharded_state.adam(m) for m in (model, reference)]
    for _ in range(3):
        step_both(run, model, reference, batches(4, 7), 1e-4)
        for optimizer in optimizers:
            optimizer.step()
    with torch.inference_mode():
        torch.testing.assert_close(model(batches(4, 7)[0]), reference(batches(4, 7)[0]))
    step_both(run, model, reference, batches(4, 7), 1e-4)


@pytest.mark.parametrize(
    ("size", "quirk", "how"),
    [
        (3, "checkpoint", "hooks"),
        ("aab", "graph break", "hooks"),
        (2, None, "stock"),
        (1, None, "hooks"),
        ("aabb", "reentrant", "eager"),
    ],
)
def test_gradients_are_those_of_the_whole_batch(size, quirk, how):
    on_ranks(quirky, size, quirk, how)


def hugging_face(make):
    model, reference = pair(make, **KEPT)
    compiled = disthooks.HookRegistry().compile(model, fullgraph=True)
    assert error_of_three_steps(compiled, reference) < 1e-4


@pytest.mark.parametrize(("make", "ranks"), [(gpt2, 2), (gpt2, "aab"), (llama, 3), (llama, "ab")])
def test_hugging_face_models_with_clipping_and_accumulation(make, ranks):
    on_ranks(hugging_face, ranks, make)


def under_autocast(make):
    """One process takes the ranks' batches in turn, since bf16 rounds by how they are grouped.

    The model is not compiled, since a compiler rounds in other places.
    """
    model, reference = pair(make, **KEPT)
    start, size = flat(reference.parameters()), dist.get_world_size()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, reference)]

    def backward(each, tokens, share):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            value = loss(each, tokens)
        (value * share).backward()

    torch.manual_seed(1)
    for number, micro_batch in enumerate(torch.randint(64, (2, size, 2, 8))):
        with model.no_sync() if number == 0 else contextlib.nullcontext():
            backward(model, micro_batch[dist.get_rank()], 0.5)
        for tokens in micro_batch:
            backward(reference, tokens, 0.5)
    for parameter in reference.parameters():
        parameter.grad /= size
    for each, optimizer in zip((model, reference), optimizers, strict=True):
        nn.utils.clip_grad_norm_(each.parameters(), 0.2)
        optimizer.step()
    assert relative_error(*(flat(m.parameters()) - start for m in (model, reference))) < 1e-4


@pytest.mark.parametrize(("make", "ranks"), [(gpt2, 3), (llama, "ab")])
def test_hugging_face_models_under_autocast(make, ranks):
    on_ranks(under_autocast, ranks, make)


def compiled_under_autocast():
    model, reference = pair(lambda: stack(2, 64), **KEPT)
    run = running("hooks", model)
    for _ in range(2):
        with torch.autocast(batches(1).device.type, torch.bfloat16):
            step_both(run, model, reference, batches(2, 64), 0.05)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), 1e-3).step()


def test_a_compiled_model_under_autocast():
    on_ranks(compiled_under_autocast, 2)


def traffic(how):
    model, _ = pair(lambda: stack(2, 128), **KEPT)
    for block in model:
        block.down.requires_grad_(False)
    run, x = running(how, model), batches(4, 128)[0].requires_grad_()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    trained = sum(p.to_local().nbytes for p in model.parameters() if p.requires_grad)
    for step in range(3):
        outputs = []
        sent = [sent_by(lambda: outputs.append(run(x).sum())) for _ in range(2)]  # noqa: B023
        sent += [sent_by(output.backward) for output in outputs]
        optimizer.step()
        if step:
            assert sent == pytest.approx([trained, 0, trained, trained], abs=2000)
    assert graphs_compiled() == (how != "eager")


@cpu_only
@pytest.mark.parametrize("how", ["hooks", "blocks", "eager"])
def test_each_weight_travels_once_after_its_update(how):
    on_ranks(traffic, "ab", how)


def order_of_work():
    model, _ = pair(lambda: nn.Sequential(*(nn.Linear(8, 8, False) for _ in range(4))), **KEPT)
    _, (code,) = run_and_get_code(running("hooks", model), torch.ones(2, 8))
    calls = [line for line in code.splitlines() if not line.lstrip().startswith("#")]
    reads = [line for line in calls if "kept_weight.default.direct(" in line]
    assert all(line.rstrip().endswith("True)") for line in reads), "a weight is copied"
    return "".join("r" * (line in reads) + "m" * ("extern_kernels.mm(" in line) for line in calls)


@cpu_only
def test_a_graph_waits_for_each_weight_only_where_it_uses_it():
    assert on_ranks(order_of_work, 2) == ["rm" * 4] * 2


class Backwards(nn.ModuleList):
    def forward(self, x):
        for layer in reversed(self[1:]):
            x = layer(x)
        return x


def order_of_gathers():
    model, _ = pair(lambda: Backwards(nn.Linear(400, 400, False) for _ in range(4)), **KEPT)
    ledger = comms.job.state.current().ledger(dist.group.WORLD, "cpu")
    for _ in range(2):
        start = ledger.cursor
        model(torch.ones(400))
        for parameter in model.parameters():
            parameter.data.mul_(2)
    return [line.entry.names[0] for line in ledger.lines(start + 1, ledger.cursor)]


@cpu_only
def test_gathers_start_in_the_order_of_use_and_an_unused_one_ends_with_the_job():
    assert on_ranks(order_of_gathers, "ab")[0] == [f"{n}.weight" for n in (3, 2, 1, 0)]


def resume(folder, first, second):
    """`first` and `second` are the options of the job that saves, and of the one that resumes."""
    train, state, adam = (getattr(test_sharded_state, name) for name in ("train", "state", "adam"))
    model, reference = pair(gpt2, **first)
    train(model, optimizer := adam(model), [0, 1])
    dcp.save(state(model, optimizer), checkpoint_id=folder)
    saved = flat(model.parameters())
    train(reference, adam(reference), [0, 1, 2], alone=True)

    model, _ = pair(gpt2, **second)
    train(model, optimizer := adam(model), [5])
    dcp.load(loaded := state(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    train(model, optimizer, [2])
    assert relative_error(*(flat(m.parameters()) - saved for m in (model, reference))) < 1e-3


@pytest.mark.parametrize("other", [{}, {"shard": False}])
def test_a_checkpoint_of_one_form_resumes_in_another(other, tmp_path):
    on_ranks(functools.partial(resume, tmp_path / "kept", KEPT, other), 3)
    on_ranks(functools.partial(resume, tmp_path / "other", other, KEPT), 2)


def copied_and_from_meta():
    torch.manual_seed(0)
    reference = stack()
    with torch.device("meta"):
        model = disthooks.data_parallel(stack(), shard=True, **KEPT)
    model.to_empty(device=torch.get_default_device()).load_state_dict(reference.state_dict())
    step_both(model, model, reference, batches(4, 7))
    twin = copy.deepcopy(model)
    nn.init.zeros_(model[0].up.weight)
    step_both(twin, twin, reference, batches(4, 7))
    step_both(twin.double(), twin, reference.double(), batches(4, 7).double())


def test_it_can_be_built_on_meta_copied_and_cast():
    on_ranks(copied_and_from_meta, 3)


def test_it_composes_with_tensor_parallel():
    on_ranks(test_sharded.with_tensor_parallel, 4, 7, KEPT)


def test_it_can_be_replicated_over_another_group():
    on_ranks(test_sharded.sharded_within_replicas, 4, KEPT)


def other_blocks():
    model, _ = pair(stack, **KEPT)
    with pytest.raises(comms.RankMismatchError, match=r"1\.up\.weight"):
        running("hooks", model[dist.get_rank()])(torch.ones(7))


def test_ranks_that_run_different_blocks_get_an_error():
    on_ranks(other_blocks, 2)


def test_the_option_is_checked():
    with pytest.raises(ValueError, match="needs shard=True"):
        disthooks.data_parallel(Block(), **KEPT)
    with pytest.raises(TypeError, match="must be True or False: 8"):
        disthooks.data_parallel(Block(), shard=True, reshard_after_forward=8)
