"""data_parallel(shard=True) against one process on the whole batch."""

import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import comms
import disthooks
from tests.helpers import (
    cpu_only,
    graphs_compiled,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    relative_error,
    use_device_of,
)
from tests.ranks.test_models import error_of_three_steps, gpt2, llama
from tests.sharded import Block, batches, flat, named, pair, stack, step_both, watched, whole


class Quirky(nn.Module):
    """No length divides by 3, and `gate` leaves some ranks with nothing."""

    def __init__(self, quirk):
        super().__init__()
        self.quirk = quirk
        self.first, self.last, self.frozen, self.unused = (nn.Linear(7, 7) for _ in range(4))
        self.block, self.gate = Block(), nn.Linear(7, 1)
        self.scale = nn.Parameter(torch.randn(()))
        self.last.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def scaled(self, x):
        return self.block(x) * self.scale

    def forward(self, x):
        x = self.frozen(self.first(x))
        if self.quirk == "graph break":
            kept = self.block.down.weight
            torch._dynamo.graph_break()
            x = x * kept.mean()
        if self.quirk in ("checkpoint", "reentrant"):
            x = checkpoint(self.scaled, x, use_reentrant=self.quirk == "reentrant")
        else:
            x = self.scaled(self.block(x))
        return self.last(x) * (x @ self.gate.weight.t()).sigmoid()


def train(quirk, how):
    model, reference = pair(lambda: Quirky(quirk))
    assert list(model.state_dict()) == list(reference.state_dict())
    assert model.last.weight is model.first.weight
    assert isinstance(model.first, nn.Linear) and not model.frozen.weight.requires_grad
    assert model.first.weight.placements == (Shard(0),)
    hooks, seen = watched()
    run = {"hooks": hooks.compile, "stock": torch.compile, "eager": lambda m: m}[how](model)
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (model, reference)]
    for _ in range(2):
        step_both(run, model, reference, batches(4, 7))
        for optimizer in optimizers:
            optimizer.step()
    # Each travels once, however often it is read.
    if (quirk, how) == (None, "hooks") and dist.get_world_size() > 1:
        sent, gathered = named(seen["backward"], "parameters"), named(seen["forward"], "weights")
        trained = [name for name, each in reference.named_parameters() if each.grad is not None]
        assert sorted(sent) == sorted(trained)
        assert len(gathered) == len(set(gathered))
        with torch.no_grad():
            torch.testing.assert_close(run(batches(4, 7)[0]), reference(batches(4, 7)[0]))


@pytest.mark.parametrize(
    ("size", "quirk", "how"),
    [
        (3, None, "hooks"),
        (2, "graph break", "hooks"),
        (3, "checkpoint", "hooks"),
        (2, "reentrant", "hooks"),
        (2, None, "stock"),
        (1, None, "hooks"),
        *((3, quirk, "eager") for quirk in (None, "checkpoint", "reentrant")),
    ],
)
def test_gradients_are_those_of_the_whole_batch(size, quirk, how):
    on_ranks(train, size, quirk, how)


def accumulate(make):
    model, reference = pair(make)
    compiled = disthooks.HookRegistry().compile(model, fullgraph=True)
    assert error_of_three_steps(compiled, reference) < 1e-4


@pytest.mark.usefixtures("shared_graphs")
@pytest.mark.parametrize(("make", "size"), [(gpt2, 2), (llama, 3)])
def test_hugging_face_models_with_clipping_and_accumulation(make, size):
    on_ranks(accumulate, size, make)


def block_by_block():
    model, reference = pair(stack)
    hooks, seen = watched()
    run = nn.Sequential(*map(hooks.compile, model))
    step_both(run, model, reference, batches(4, 7).requires_grad_())
    assert graphs_compiled() == 1
    assert sorted(named(seen["forward"], "weights")) == ["down.weight", "up.bias", "up.weight"]


def test_blocks_share_one_graph():
    on_ranks(block_by_block, 3)


def varying_batches():
    model, reference = pair(lambda: nn.Sequential(nn.LayerNorm(7), Block(), nn.Linear(7, 7)))
    run = disthooks.HookRegistry().compile(model)
    for rows in ([4, 4], [4, 300], [1, 5]):
        step_both(run, model, reference, [batches(n, 7)[0] for n in rows])


def test_ranks_may_have_batches_of_other_sizes():
    on_ranks(varying_batches, 2)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(4, 7, 7))

    def chosen(self, x):
        return sum(x @ self.weights[each] for each in range(len(x))).tanh()

    def forward(self, x):
        return checkpoint(self.chosen, x, use_reentrant=False)


def uneven_reads():
    model, reference = pair(Experts)
    step_both(model, model, reference, [batches(n, 7)[0] for n in (1, 3)])


def test_uncompiled_ranks_may_read_a_weight_unequally_often():
    on_ranks(uneven_reads, 2)


class Particular(nn.Module):
    """It counts on getting the parameters themselves."""

    def __init__(self):
        super().__init__()
        self.scales = nn.ParameterList(torch.randn(7) for _ in range(3))
        self.shift, self.block = nn.Parameter(torch.randn(7)), Block()

    def forward(self, x):
        with torch.no_grad():
            shift = self.shift
        for scale in self.scales[1:]:
            x = x * scale
        x = x + shift if isinstance(self.shift, nn.Parameter) else x
        selective = functools.partial(
            create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
        )
        return checkpoint(self.block, x, use_reentrant=False, context_fn=selective)


def like_parameters(compiled):
    model, reference = pair(Particular)

    def step(x):
        model.shift.grad = None
        return model(x)

    run, inputs = disthooks.HookRegistry().compile(step) if compiled else step, batches(4, 7)
    step_both(run, model, reference, inputs)
    run(inputs[dist.get_rank()]).square().sum().backward()
    torch.testing.assert_close(whole(model.shift.grad), reference.shift.grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("shared_graphs")
def test_gathered_weights_act_as_the_parameters(compiled):
    on_ranks(like_parameters, 2, compiled)


class Marked(nn.Linear):
    """It reads its weight's gradient, and attributes that the script has set on that weight."""

    counts = False

    def forward(self, x):
        if self.counts:
            self.weight.scale += 1
        scale = self.weight.scale * getattr(self.weight, "late", 1)
        return super().forward(x) * (scale if self.weight.grad is None else -2 * scale)


def marked(compiled):
    model, reference = pair(lambda: Marked(7, 7))
    run, x = disthooks.HookRegistry().compile(model) if compiled else model, batches(4, 7)[0]
    model.weight.scale = reference.weight.scale = 2
    for step in range(5):
        outputs = run(x), reference(x)
        torch.testing.assert_close(*outputs)
        for each, output in zip((model, reference), outputs, strict=True):
            output.sum().backward()
            vars(each.weight).update({"late": 3} if step else {})
            each.counts = step >= 2
    assert model.weight.scale == reference.weight.scale == 4
    torch.testing.assert_close(whole(model.weight.grad), reference.weight.grad)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("shared_graphs")
def test_a_gathered_weight_has_the_grad_and_attributes_of_its_parameter(compiled):
    on_ranks(marked, 2, compiled)


def head_in_the_loss():
    model, reference = pair(lambda: stack(2))

    def with_head(each, read):
        return lambda x: each(x) @ read(each[0].up.weight).t() + read(each[1].up.bias.norm())

    plain = with_head(reference, lambda weight: weight)
    plain.zero_grad, plain.parameters = reference.zero_grad, reference.parameters
    step_both(with_head(model, lambda weight: weight.full_tensor()), model, plain, batches(4, 7))


def test_the_gradient_through_full_tensor_is_averaged():
    on_ranks(head_in_the_loss, 3)


class Pooling(nn.Module):
    def __init__(self, with_whole):
        super().__init__()
        self.with_whole, self.linear, self.block = with_whole, nn.Linear(7, 7), Block()

    def forward(self, x):
        states = self.linear(self.block(x))
        return states if self.with_whole else states[:, :2], states[:, 0]


def shared_results(with_whole):
    model, reference = pair(lambda: Pooling(with_whole))
    compiled = disthooks.HookRegistry().compile(model, fullgraph=with_whole)
    inputs = batches(2, 3, 7)
    for run in (compiled, reference):
        states, first = run(inputs[0])
        first.mul_(2)
        states.square().sum().backward()
    gradients = (flat(p.grad for p in each.parameters()) for each in (model, reference))
    assert relative_error(*gradients) < 1e-5


@pytest.mark.parametrize("with_whole", [True, False])
@pytest.mark.usefixtures("shared_graphs")
def test_results_may_be_views_of_one_tensor(with_whole):
    on_ranks(shared_results, 2, with_whole)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(7, 8), nn.MultiheadAttention(8, 2)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 5))
        self.scales = nn.ParameterList([torch.randn(5)])

    def forward(self, x):
        x = self.lstm(x)[0]
        return self.normed(self.attention(x, x, x)[0]) * self.scales[0]


def stock_modules():
    model, reference = pair(Recurrent)
    for run in (model, model, disthooks.HookRegistry().compile(model)):
        step_both(run, model, reference, batches(4, 2, 7), 1e-4)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), 0.01).step()
    assert all(isinstance(each, DTensor) for each in model.lstm._flat_weights)
    twin = copy.deepcopy(model)
    step_both(twin, twin, reference, batches(4, 2, 7), 1e-4)


@pytest.mark.usefixtures("shared_graphs")
def test_modules_that_keep_or_compute_their_weights():
    on_ranks(stock_modules, 2)


def saved_bytes(autocast):
    model, reference = pair(lambda: stack(2, 64))
    hooks, seen = watched()
    run, saved = hooks.compile(model), []
    device = batches(1).device.type
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        step_both(run, model, reference, batches(2, 64), 0.05 if autocast else 1e-5)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            run(batches(2, 64)[0])
    assert max(each.numel() for each in saved) == 64 * 128 // 2  # a shard, and nothing whole
    for phase in ("forward", "backward"):
        gathers = {each["dtype"] for each in seen[phase] if each["weights"]}
        assert gathers == {torch.bfloat16 if autocast else torch.float32}
    assert {each["dtype"] for each in seen["backward"] if each["parameters"]} == {torch.float32}


@pytest.mark.parametrize("autocast", [False, True])
def test_weights_are_gathered_again_for_backward_in_the_type_that_is_used(autocast):
    on_ranks(saved_bytes, 2, autocast)


def order_of_work():
    """For each graph, a letter for each gather, scatter and matmul, in the order of its code."""
    model, _ = pair(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))))
    hooks = disthooks.HookRegistry("default,bucket:max_mb=0.2,overlap:max_in_flight_mb=0.8")
    x = torch.ones(2, 256, requires_grad=True)
    _, codes = run_and_get_code(lambda: hooks.compile(model)(x).sum().backward())
    letters = {"comms.all_gather": "g", "comms.reduce_scatter": "s", "extern_kernels.": "m"}
    calls = (re.findall(rf"({'|'.join(letters)})[\w.]*\(", code) for code in codes)
    return ["".join(map(letters.get, each)) for each in calls]


@cpu_only
def test_weights_are_prefetched_but_only_within_the_cap():
    forward, backward = on_ranks(order_of_work, 2)[0]
    assert forward.count("g") == 9  # The biases share a bucket, which must not hold up the work.
    assert 2 < forward.index("m") <= 5  # those two that are needed, and three within the cap
    assert backward.count("g") == 8
    gathered = [backward[:at].count("g") for at, each in enumerate(backward) if each == "s"]
    # When a layer's gradient leaves, the next layer's weight is on its way.
    assert all(1 <= count - layer <= 3 for layer, count in enumerate(gathered[:7], 1)), backward


def compressing(passes, lossy_weights):
    model, reference = pair(lambda: stack(3, 160))
    hooks, seen = watched(passes)
    x = batches(4, 160)[dist.get_rank()].requires_grad_()
    (output := hooks.compile(model)(x)).sum().backward()
    lossy = [
        {*named([c for c in seen[p] if c["codec"]], "weights")} for p in ("forward", "backward")
    ]
    assert lossy[0] == lossy[1] == lossy_weights
    assert any(each["codec"] and each["parameters"] for each in seen["backward"]) != bool(
        lossy_weights
    )
    error = relative_error(output, reference(x))
    assert 1e-4 < error < 0.02 if lossy_weights else error < 1e-5


@needs_fbgemm
@pytest.mark.parametrize(
    ("passes", "lossy_weights"),
    [
        ("default,compress", set()),
        ("default,compress:phase=forward:exclude=up", {f"{n}.down.weight" for n in range(3)}),
    ],
)
def test_compress_takes_weights_only_when_asked(passes, lossy_weights):
    on_ranks(compressing, 2, passes, lossy_weights)


def same_weights_both_ways():
    """Linear layers: the input's gradient then shows the weights that backward has used."""
    model, _ = pair(lambda: nn.Sequential(nn.Linear(301, 301), nn.Linear(301, 301, bias=False)))
    nn.init.zeros_(model[0].bias)
    x = torch.eye(301, requires_grad=True)
    hooks = disthooks.HookRegistry("default,compress:phase=forward")
    (product := hooks.compile(model)(x)).backward(torch.eye(301))
    exact = model(x)
    assert relative_error(x.grad, product.t()) < 1e-5 < 1e-3 < relative_error(product, exact)


@needs_fbgemm
@pytest.mark.parametrize("ranks", [3, "aabb"])
@pytest.mark.usefixtures("shared_graphs")
def test_backward_sees_the_lossy_weights_that_forward_saw(ranks):
    on_ranks(same_weights_both_ways, ranks)


def with_tensor_parallel(width, options):
    world = comms.init_comms({"dp": 2, "tp": 2})
    use_device_of(world)

    def make():
        return nn.Sequential(nn.LayerNorm(width), Block(width))

    torch.manual_seed(0)
    reference = make()
    plan = {"1.up": ColwiseParallel(), "1.down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(reference), world.mesh["tp"], plan)
    disthooks.data_parallel(model, world.group("dp"), shard=True, **options)
    assert torch.equal(flat(model.parameters()), flat(reference.parameters()))
    nn.init.normal_(reference[1].up.weight, std=0.3)
    model.load_state_dict(reference.state_dict())
    hooks, seen = watched()
    inputs = batches(4, width)[[0, 0, 1, 1]]
    for run in (model, hooks.compile(model, fullgraph=True)):
        step_both(run, model, reference, inputs, 1e-4)
    assert {each["group_name"] for each in seen["backward"]} == {"dp", "tp"}
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 1) for each in (model, reference)]
    torch.testing.assert_close(whole(norms[0]), norms[1])


@pytest.mark.parametrize("width", [8, 7])
def test_it_composes_with_tensor_parallel(width):
    on_ranks(with_tensor_parallel, 4, width, {})


def sharded_within_replicas(options):
    world = comms.init_comms({"replica": 2, "shard": 2})
    use_device_of(world)
    model, reference = pair(Block, world.group("shard"), **options)
    disthooks.data_parallel(model, world.group("replica"))
    for run in (model, disthooks.HookRegistry().compile(model)):
        step_both(run, model, reference, batches(4, 7))


@pytest.mark.usefixtures("shared_graphs")
def test_a_sharded_model_can_be_replicated_over_another_group():
    on_ranks(sharded_within_replicas, 4, {})


def compile_once():
    model, reference = pair(stack)
    step_both(disthooks.HookRegistry().compile(model), model, reference, batches(4, 7))
    counts = torch._dynamo.utils.counters["inductor"]
    return counts["fxgraph_cache_hit"], counts["fxgraph_cache_miss"]


def test_a_second_job_hits_the_cache():
    on_ranks(compile_once, 2)
    assert on_ranks(compile_once, 2) == [(2, 0), (2, 0)]


def uncompiled_and_large():
    model, _ = pair(lambda: nn.Linear(512, 512))
    model.weight.requires_grad_(False)
    with messages_logged() as messages:
        for _ in range(2):
            model(torch.ones(512)).sum().backward()
    return messages


def test_uncompiled_code_says_once_that_it_keeps_weights():
    for (message,) in on_ranks(uncompiled_and_large, 2):
        assert "keeps those weights whole" in message
