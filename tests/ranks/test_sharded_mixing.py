"""A sharded parameter is whole in any call that also has a plain tensor."""

import functools
import gc
import inspect

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

import comms
from tests.helpers import on_ranks, outcomes
from tests.sharded import KEPT, Block, batches, pair, running, step_both

pytestmark = pytest.mark.usefixtures("shared_graphs")


class FusedHead(torch.autograd.Function):
    """Like a fused loss, it works in buffers of its own."""

    @staticmethod
    def forward(ctx, hidden, weight):
        assert not isinstance(weight, DTensor)
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, torch.zeros_like(weight).addmm_(gradient.t(), hidden)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return hidden @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ hidden


product = Product.apply  # Libraries bind it before any model is sharded.


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.body = nn.Parameter(torch.randn(7)), Block()
        self.first, self.head = nn.Linear(7, 7), nn.Linear(7, 7, bias=False)
        self.head.weight = self.first.weight

    def encode(self, x):
        return self.body(x + self.position)

    def forward(self, x):
        return self.encode(self.first(x))


class Penalized(Model):
    def penalty(self):
        return sum(p.square().sum() for p in self.parameters()) / 100

    def forward(self, x):
        x = x.to(next(self.parameters()).dtype) * next(self.parameters())
        return super().forward(x).mean() + self.penalty()


class Flattening(Penalized):
    def penalty(self):
        return nn.utils.parameters_to_vector(self.parameters()).norm()


def assigned(model, x):
    hidden = model(x).clone()
    hidden[0] = model.position
    return hidden


USES = {
    "transposed": lambda model, x: model(x) @ model.head.weight.T,
    "linear": lambda model, x: nn.functional.linear(model(x), model.head.weight, model.position),
    "cast": lambda model, x: model(x).double() @ model.head.weight.double(),
    "some rows": lambda model, x: model(x) @ model.head.weight[2:5].t(),
    "looked up": lambda model, x: model(x) * model.head.weight[x.argmax(1)],
    "function": lambda model, x: FusedHead.apply(model(x), model.head.weight),
    "one value": lambda model, x: model(x) + model.position * x[0, :1],
    "assigned": assigned,
    "largest": lambda model, x: model(x) * model.head.weight.abs().amax(),
    "method": lambda model, x: model.encode(x),
    "penalty": lambda model, x: model(x).mean() + model.head.weight.norm(),
}


def check(use, make, how, options, inputs):
    model, reference = pair(make, **options)
    register_fsdp_forward_method(model, "encode")
    run, plain = functools.partial(running(how, use), model), functools.partial(use, reference)
    plain.zero_grad, plain.parameters = reference.zero_grad, reference.parameters
    for _ in range(2):
        step_both(run, model, plain, inputs, 1e-4)
        for each in (model, reference):
            torch.optim.SGD(each.parameters(), 1e-3).step()
        with torch.no_grad():
            torch.testing.assert_close(
                use(model, inputs[dist.get_rank()]), plain(inputs[dist.get_rank()])
            )


def uses(how, options, names):
    for name in names:
        check(USES[name], Model, how, options, batches(4, 7))
    for make in (Penalized, Flattening):
        check(lambda model, x: model(x), make, how, options, batches(4, 7))


@pytest.mark.parametrize("options", [{}, KEPT])
def test_a_loss_or_a_method_may_read_any_weight(options):
    on_ranks(uses, 3, "eager", options, list(USES))


def test_and_may_be_compiled():
    on_ranks(uses, 2, "hooks", KEPT, ["transposed", "function", "method"])


def bound_early():
    def use(model, x):
        return product(model.body(x), model.head.weight)

    if inspect.ismethod(product):
        return check(use, Model, "eager", {}, batches(4, 7))
    with pytest.raises(RuntimeError, match="has a plain gradient"):  # It is written in C++.
        check(use, Model, "eager", {}, batches(4, 7))


def test_an_autograd_function_that_was_bound_early_gives_no_wrong_gradient():
    on_ranks(bound_early, 2)


def chunked(model, x):
    return torch.cat([row @ model.head.weight.T for row in model(x).split(1)])


def uneven_chunks(options):
    check(chunked, Model, "eager", options, [batches(n, 7)[0] for n in (2, 5)])


@pytest.mark.parametrize("options", [{}, KEPT])
def test_a_chunked_loss_gathers_once_so_ranks_may_have_more_chunks_or_fewer(options):
    on_ranks(uneven_chunks, 2, options)


def writes_and_scalars():
    model, reference = pair(Model, **KEPT)
    with torch.no_grad():
        assert isinstance(model.head.weight * torch.tensor(2.0), DTensor)
    with torch.no_grad(), pytest.raises(RuntimeError, match="got mixed"):
        model.head.weight.add_(torch.ones(7, 7))
    with pytest.raises(RuntimeError, match="embedding writes to a sharded tensor"):
        nn.functional.embedding(torch.arange(7), model.head.weight, max_norm=0.1)
    step_both(model, model, reference, batches(4, 7))


def test_a_write_never_goes_to_a_gathered_copy():
    on_ranks(writes_and_scalars, 2)


def write_between_reads(options):
    model, reference = pair(Model, **options)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(*(torch.eye(7) @ m.head.weight for m in (model, reference)))
            model.head.weight.to_local().data.mul_(2), reference.head.weight.mul_(2)
    with torch.no_grad():
        model.head.weight.type_as(torch.ones(7)).zero_()
    with pytest.raises(RuntimeError, match="would reach only a gathered copy"):
        model(torch.ones(7))
    step_both(model, model, reference, batches(4, 7))


@pytest.mark.parametrize("options", [{}, KEPT])
def test_no_write_between_two_reads_is_lost(options):
    on_ranks(write_between_reads, 2, options)


def casts_in_uneven_chunks():
    model, _ = pair(Model)
    hidden = model(torch.ones(1 + dist.get_rank(), 7)).double()
    sum(row @ model.head.weight.double() for row in hidden).sum().backward()


def test_ranks_that_gather_unequally_often_get_an_error():
    errors = [each.error for each in outcomes(casts_in_uneven_chunks, 2)]
    assert all(errors) and any(isinstance(each, comms.RankMismatchError) for each in errors)


class OnShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, sharded, plain):
        return sharded.to_local() * plain


def other_code_on_an_equal_mesh():
    other = fully_shard(nn.Linear(7, 8))
    other(torch.ones(7)).sum().backward()
    for _ in range(3):
        model, _ = pair(Model)
        gc.collect()  # The last model is gone, with its mesh.
        model.position.data = model.position.data * 0
        assert not model.position.full_tensor().any()
    assert other.weight.device_mesh == model.position.device_mesh
    assert OnShards.apply(other.weight, torch.ones(7)).shape == (4, 7)
    assert isinstance(other.weight * torch.tensor(2.0), DTensor)


def test_other_dtensors_stay_sharded_and_ours_stay_known():
    on_ranks(other_code_on_an_equal_mesh, 2)


def compiled_loss():
    loss = running("hooks", lambda hidden, weight: hidden @ weight.T)
    check(lambda model, x: loss(model(x), model.head.weight), Model, "eager", {}, batches(4, 7))


def test_ranks_with_uneven_shards_do_not_share_a_compiled_loss():
    for _ in range(2):
        on_ranks(compiled_loss, 2)


def generate(options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 33}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, initializer_range=0.3, eos_token_id=None, pad_token_id=0
    )
    models = pair(lambda: transformers.LlamaForCausalLM(config).eval(), **options)
    prompt, length = torch.tensor([[3, 4, 5 + dist.get_rank()]]), 3 + 3 * dist.get_rank()
    assert torch.equal(
        *(m.generate(prompt, max_new_tokens=length, do_sample=False) for m in models)
    )


@pytest.mark.parametrize("options", [{}, KEPT])
def test_generate_with_answers_of_unequal_length(options):
    on_ranks(generate, 2, options)
