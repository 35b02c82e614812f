"""Initializing, saving and loading sharded models."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import comms
import disthooks
from tests.helpers import on_ranks, relative_error, use_device_of
from tests.ranks.test_forward_like_ddp import CallableTwice
from tests.ranks.test_models import gpt2, loss
from tests.sharded import Block, batches, flat, pair, stack, step_both, whole


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def train(model, optimizer, steps, alone=False):
    for step in steps:
        torch.manual_seed(step)
        tokens = torch.randint(64, (6, 8))
        loss(
            model, tokens if alone else tokens.chunk(dist.get_world_size())[dist.get_rank()]
        ).backward()
        optimizer.step()
        optimizer.zero_grad()


def state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(folder):
    model, _ = pair(gpt2)
    train(disthooks.HookRegistry().compile(model), optimizer := adam(model), [0, 1])
    dcp.save(state(model, optimizer), checkpoint_id=folder)


def resume(folder):
    comms.init_comms()
    torch.manual_seed(0)
    reference = gpt2()
    train(reference, optimizer := adam(reference), [0, 1], alone=True)
    saved = flat(reference.parameters())
    train(reference, optimizer, [2], alone=True)

    with torch.device("meta"):
        ours = disthooks.data_parallel(gpt2(), shard=True)
    assert all(each.is_meta for each in ours.parameters())
    ours.to_empty(device=saved.device)
    assert ours.lm_head.weight is ours.transformer.wte.weight
    for model in (ours, fully_shard(gpt2())):
        loaded = state(model, optimizer := adam(model))
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        train(model, optimizer, [2])
        assert all(each["exp_avg"].placements == (Shard(0),) for each in optimizer.state.values())
        updates = [flat(each.parameters()) - saved for each in (model, reference)]
        assert relative_error(*updates) < 1e-3
    return saved.cpu()


@pytest.mark.usefixtures("shared_graphs")
def test_a_checkpoint_of_3_ranks_resumes_on_2_and_under_fsdp_and_loads_plainly(tmp_path):
    on_ranks(save, 3, tmp_path / "saved")
    expected, _ = on_ranks(resume, 2, tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    (plain := gpt2()).load_state_dict(torch.load(tmp_path / "whole.pt")["model"])
    torch.testing.assert_close(flat(plain.parameters()), expected)


def from_meta(assign):
    torch.manual_seed(0)
    reference = stack()
    with torch.device("meta"):
        model = disthooks.data_parallel(stack(), shard=True)
    if not assign:
        model.to_empty(device=torch.get_default_device())
        torch.manual_seed(0)
        for module in (each for each in model.modules() if isinstance(each, nn.Linear)):
            module.reset_parameters()
        assert torch.equal(flat(model.parameters()), flat(reference.parameters()))
        nn.init.zeros_(model[0].up.weight)
    model.load_state_dict(reference.state_dict(), assign=assign)
    assert all(type(each) is torch.Tensor for each in reference.state_dict().values())
    step_both(model, model, reference, batches(4, 7))


def test_a_model_on_meta_is_sharded_and_then_initialized_or_loaded():
    on_ranks(from_meta, 3, False)
    on_ranks(from_meta, 2, True)


def own_generator(weight):
    weight.normal_(generator=torch.Generator(weight.device).manual_seed(3))


INITIALIZERS = {
    "kaiming": nn.init.kaiming_uniform_,
    "truncated": lambda weight: nn.init.trunc_normal_(weight, a=-1, b=1),
    "orthogonal": nn.init.orthogonal_,
    "eye": nn.init.eye_,
    "generator": own_generator,
    "noise": lambda weight: weight.add_(torch.randn_like(weight)),
    "mask": lambda weight: weight.mul_(torch.bernoulli(weight.sigmoid())),
    "exponential": lambda weight: weight.data.exponential_(),
    "transposed": lambda weight: weight.t().normal_(),
    "rows": lambda weight: weight[1:4].normal_(),
    "chunks": lambda weight: [nn.init.xavier_uniform_(each) for each in weight.chunk(3)],
    "split": lambda weight: torch.split(weight.data, [2, 5])[1].narrow(0, 1, 2).zero_(),
    "diagonal": lambda weight: weight.diagonal().fill_(1),
    "norm": lambda weight: weight.div_(weight.norm().item() + float(weight.max())),
}


@torch.no_grad()
def initialize():
    for name, initializer in INITIALIZERS.items():
        results = []
        for each in pair(lambda: nn.Linear(4, 7)):
            torch.manual_seed(5)
            initializer(each.weight)
            results.append((whole(each.weight), torch.rand(3)))
        torch.testing.assert_close(*results, msg=name)


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_initializers_give_the_plain_values_and_keep_the_generators_in_step(ranks):
    on_ranks(initialize, ranks)


def initialize_with_tensor_parallel():
    world = comms.init_comms({"dp": 2, "tp": 2})
    use_device_of(world)
    model, reference = (nn.Sequential(nn.Linear(7, 7), Block()) for _ in range(2))
    plan = {"1.up": ColwiseParallel(), "1.down": RowwiseParallel()}
    parallelize_module(model, world.mesh["tp"], plan)
    disthooks.data_parallel(model, world.group("dp"), shard=True)
    for each in (model, reference):
        torch.manual_seed(0)
        for parameter in each.parameters():
            nn.init.normal_(parameter)
    assert torch.equal(flat(model.parameters()), flat(reference.parameters()))

    torch.manual_seed(dist.get_rank())
    copies = [nn.init.normal_(model[0].weight).detach().to_local(), None]
    dist.all_gather_object(copies, copies[0].cpu(), group=world.group("tp"))
    assert torch.equal(*copies)

    model[1].up.register_forward_hook(lambda module, *_: setattr(module.weight, "grad", None))
    with pytest.raises(RuntimeError, match="sets the grad of a sharded weight"):
        model(torch.ones(2, 7))


def test_initializers_with_tensor_parallel_keep_replicas_equal():
    on_ranks(initialize_with_tensor_parallel, 4)


class Codebook(nn.Module):
    """Its output depends on buffers that it updates."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(7, 7), nn.BatchNorm1d(7)
        self.register_buffer("code", torch.zeros(7))

    def forward(self, x):
        x = self.linear(x) + self.code
        self.code.add_(x.detach().mean(0))
        return self.norm(x) + x


def buffers_like_ddp(how):
    model, reference = pair(Codebook)
    hooks, ddp = disthooks.HookRegistry(), nn.parallel.DistributedDataParallel(reference)
    runs = {
        "a copy": lambda: copy.deepcopy(model),
        "compiled": lambda: hooks.compile(model, fullgraph=True),
        "inside a graph": lambda: hooks.compile(lambda x: model(x), fullgraph=True),
    }
    run, x = runs[how](), batches(4, 7)[dist.get_rank()]
    for call in ("sync", "sync", "no_sync", "sync", "no_grad", "no_grad", "sync"):
        outputs = []
        for each, owner in ((run, run if how == "a copy" else model), (ddp, ddp)):
            contexts = {"no_sync": owner.no_sync, "no_grad": torch.no_grad}
            with contexts.get(call, contextlib.nullcontext)():
                outputs.append(each(x))
                if outputs[-1].requires_grad:
                    outputs[-1].sum().backward()
        torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("ranks", "how"), [(3, "a copy"), ("ab", "compiled"), (2, "inside a graph")]
)
@pytest.mark.usefixtures("shared_graphs")
def test_buffers_follow_the_rule_of_ddp(ranks, how):
    on_ranks(buffers_like_ddp, ranks, how)


def buffers_twice_in_a_graph():
    def twice(model, x):
        return (model(x) * model(x + 1)).sum()

    model, reference = pair(Codebook)
    compiled, x = disthooks.HookRegistry().compile(twice), batches(4, 7)[dist.get_rank()]
    ddp = CallableTwice(reference)
    for _ in range(2):
        losses = compiled(model, x), twice(ddp, x)
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
        sum(losses).backward()


@pytest.mark.usefixtures("shared_graphs")
def test_buffers_are_broadcast_between_two_calls_in_one_graph():
    on_ranks(buffers_twice_in_a_graph, 2)


def own_buffers():
    model = nn.BatchNorm1d(4)
    model._ddp_params_and_buffers_to_ignore = ["running_mean"]
    disthooks.data_parallel(model, shard=True)
    for _ in range(2):
        model(torch.full((2, 4), float(dist.get_rank()))).sum().backward()
    return model.running_mean[0].item()


def test_a_listed_buffer_stays_each_ranks_own():
    assert on_ranks(own_buffers, 2) == pytest.approx([0, 0.19])


def in_several_calls():
    torch.manual_seed(0)
    reference = stack()
    torch.manual_seed(0)
    model = stack()
    model[2].up.bias.no_decay = True
    disthooks.data_parallel(model[0], shard=True)
    disthooks.data_parallel(model, shard=True)
    for each in (model, reference):
        torch.manual_seed(1)
        each.append(nn.Linear(7, 2))
    disthooks.data_parallel(model, shard=True)
    assert model[2].up.bias.no_decay
    step_both(model, model, reference, batches(4, 7))
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.AdamW(model.parameters(), foreach=True).step()


def test_a_second_call_shards_what_is_new():
    on_ranks(in_several_calls, 2)


def update_by_hand():
    model, reference = pair(stack)
    run = disthooks.HookRegistry().compile(model)
    for _ in range(2):
        step_both(run, model, reference, batches(4, 7))
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.grad.data = parameter.grad.data.clamp(-1, 1)
            parameter.data = parameter.data - 0.1 * parameter.grad.data
            parameter.data *= 0.9
    torch.testing.assert_close(flat(model.parameters()), flat(reference.parameters()))
    with pytest.raises(TypeError, match="use the model's load_state_dict"):
        model[0].up.weight.data = reference[0].up.weight.data


@pytest.mark.usefixtures("shared_graphs")
def test_assigning_to_data_changes_the_values():
    on_ranks(update_by_hand, 3)


def write_to_rows():
    model, reference = pair(lambda: nn.Embedding(5, 4, padding_idx=3))
    for each in (model, reference):
        stale = each.weight.data[4]
        nn.init.ones_(each.weight)
        each._fill_padding_idx_with_zero()
        each.weight.data[1:3].view(-1)[2:6].fill_(2)
        each.weight.data[0, 1] = 3
        each.weight.data[:, 3].mul_(5)
        nn.init.constant_(each.weight[2, :1], 9)
        with torch.no_grad():
            nn.init.constant_(each.weight[0].data[2:], 7)
            each.weight[4] += 1
        stale.sum()
    assert torch.equal(flat(model.parameters()), flat(reference.parameters()))


def test_writes_to_some_rows_reach_the_shards():
    on_ranks(write_to_rows, 3)
