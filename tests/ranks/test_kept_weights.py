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
    assert_same_on_all_ranks,
    cpu_only,
    graphs_compiled,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    relative_error,
)
from tests.ranks import test_sharded, test_sharded_state
from tests.ranks.test_models import error_of_three_steps, gpt2, llama, loss
from tests.sharded import KEPT, Block, batches, flat, pair, stack, step_both, whole

pytestmark = pytest.mark.usefixtures("shared_graphs")
LOSSY = "default,compress:codec=int4:phase=forward"


def running(how, model, passes="default"):
    if how == "blocks":
        return nn.Sequential(*map(disthooks.HookRegistry(passes).compile, model))
    ways = {"hooks": disthooks.HookRegistry(passes).compile, "stock": torch.compile}
    return ways.get(how, lambda each: each)(model)


def sent_by(work):
    """The bytes that this rank sends to other hosts meanwhile."""
    world = comms.init_comms()
    before = world.bytes_between_hosts
    work()
    return world.bytes_between_hosts - before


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


def on_last_rank(parameter):
    if dist.get_rank() == dist.get_world_size() - 1:
        parameter.to_local()[0, 0] += 1


def swap_rows(parameter):
    local = parameter.to_local().data
    local.copy_(local.flip(0))


def assign(parameter):
    parameter.data = parameter.data * 1.5


CHANGES = (
    lambda parameter: parameter.mul_(0.9),
    lambda parameter: parameter.data.add_(0.01),
    lambda parameter: parameter.to_local().data.mul_(2),
    lambda parameter: parameter.to_local().data.neg_(),
    lambda parameter: parameter[1].zero_(),
    nn.init.xavier_uniform_,
    *(on_last_rank, swap_rows, assign),
)


def changes(how, passes):
    model, reference = pair(lambda: stack(2, 128), **KEPT)
    run, x = running(how, model, passes), batches(4, 128)[0]
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    for change in CHANGES:
        for _ in range(2):
            run(x).sum().backward()
            optimizer.step()
        run(x)
        with torch.no_grad():
            change(model[1].up.weight)
        reference.load_state_dict({k: whole(v) for k, v in model.state_dict().items()})
        assert relative_error(run(x), reference(x)) < 1e-4


@pytest.mark.parametrize(
    ("how", "passes"),
    [("hooks", "default"), ("eager", ""), pytest.param("hooks", LOSSY, marks=needs_fbgemm)],
)
def test_any_change_to_a_shard_is_noticed(how, passes):
    on_ranks(changes, 3, how, passes)


def changed_in_the_graph(how, through_data):
    model, reference = pair(Block, **KEPT)

    def decay_and_run(each, x):
        with torch.no_grad():
            for parameter in each.parameters():
                (parameter.data if through_data else parameter).mul_(0.5)
            return each(x)

    run, x = running(how, decay_and_run), batches(4, 7)[0]
    for _ in range(2):
        torch.testing.assert_close(run(model, x), decay_and_run(reference, x))
        torch.testing.assert_close(model(x), reference(x))


@pytest.mark.parametrize(("how", "through_data"), [("hooks", True), ("stock", False)])
def test_a_graph_may_change_the_weights_before_it_reads_them(how, through_data):
    on_ranks(changed_in_the_graph, 2, how, through_data)


class Editing(nn.Linear):
    """Inductor would like to drop these copies, and to write over the weight."""

    def forward(self, x):
        edited = self.weight.clone()
        edited[x[0].argmax().view(1)] = 0
        return x @ edited + (self.bias * 2).cos(), self.bias.clone()


def copies_in_the_graph(how):
    model, reference = pair(lambda: Editing(7, 7), **KEPT)
    run = running(how, model)
    for x in torch.eye(7)[:3].view(3, 1, 7):
        results = run(x)
        torch.testing.assert_close(results, reference(x))
        results[1].detach().zero_()
        results[0].sum().backward()


@pytest.mark.parametrize("how", ["hooks", "stock"])
def test_compiled_code_never_writes_to_a_kept_weight(how):
    on_ranks(copies_in_the_graph, 2, how)


class Clamping(nn.Linear):
    clamps = False

    def forward(self, x):
        if self.clamps:
            self.weight.data.clamp_(max=0)
        return super().forward(x)


def write_in_forward():
    model, reference = pair(lambda: Clamping(7, 7), **KEPT)
    model.clamps = True
    with pytest.raises(RuntimeError, match="the forward pass changes the values"):
        model(batches(4, 7)[0])
    model.clamps = False
    step_both(model, model, reference, batches(4, 7))


def test_a_write_in_the_forward_pass_is_refused_and_leaves_no_trace():
    on_ranks(write_in_forward, 2)


class Shown(nn.Linear):
    """With the identity as its input, it returns the weight that it has used."""

    def forward(self, x):
        return x @ self.weight


def differences(codec, most_bytes):
    model, _ = pair(lambda: Shown(256, 256, bias=False), **KEPT)
    run = running("hooks", model, f"default,compress:codec={codec}:phase=forward")
    optimizer, eye = torch.optim.AdamW(model.parameters(), 1e-4), torch.eye(256)
    saved, errors = copy.deepcopy(model.state_dict()), []

    def used():
        assert_same_on_all_ranks(weight := run(eye))
        return weight, relative_error(weight, whole(model.weight))

    with messages_logged() as messages:
        for step in range(40):
            sent = sent_by(lambda: run(eye))
            weight, error = used()
            assert not step or sent < most_bytes * 256 * 256 + 2000
            errors.append(error)
            weight.backward(batches(40, 256, 256)[dist.get_rank()][step])
            optimizer.step()
            optimizer.zero_grad()
    assert errors[0] == 0 < min(errors[1:]) and max(errors[20:]) <= max(errors[:20]) < 1e-3
    assert not messages
    edits = (
        lambda: model.load_state_dict(saved),
        lambda: model.weight.data.mul_(3),
        lambda: model.weight.data.mul_(1.001),
        lambda: model.weight.data.mul_(1.05),  # Not much, but far more than the change before.
    )
    for edit, is_exact in zip(edits, (True, True, False, True), strict=True):
        edit()
        assert (used()[1] == 0) == is_exact
    model.weight.data.mul_(1.001)
    assert used()[1] > 0 and torch.equal(running("hooks", model)(eye), whole(model.weight))


@needs_fbgemm
@pytest.mark.parametrize(
    ("ranks", "codec", "most_bytes"), [("ab", "int4", 0.28), ("aab", "int8", 1)]
)
def test_lossy_differences_do_not_build_up_and_large_changes_are_exact(ranks, codec, most_bytes):
    on_ranks(differences, ranks, codec, most_bytes)


def excluded():
    model, _ = pair(lambda: nn.Sequential(Shown(256, 256, bias=False)), **KEPT)
    run, eye = running("hooks", model, f"{LOSSY}:exclude=weight"), torch.eye(256)
    for _ in range(2):
        assert torch.equal(run(eye), whole(model[0].weight))
        model[0].weight.data.mul_(1.001)


@needs_fbgemm
def test_exclude_keeps_a_weight_exact():
    on_ranks(excluded, 2)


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
