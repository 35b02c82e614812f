"""What is done to a model after data_parallel must never leave a gradient unaveraged."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

import disthooks
from tests.helpers import assert_same_on_all_ranks, graphs_compiled, on_ranks

RATE = 0.1


def model_and_reference():
    torch.manual_seed(0)
    model = disthooks.data_parallel(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)))
    return model, copy.deepcopy(model)


def batches(count=1):
    return torch.randn(count, dist.get_world_size(), 3, 4)


def assert_trains_alike(run, model, reference, micro_batches=1, steps_itself=False):
    for _ in range(2):
        for number, x in enumerate(batches(micro_batches), 1):
            with model.no_sync() if number < micro_batches else contextlib.nullcontext():
                run(x[dist.get_rank()]).square().mean().backward()
            reference(x).square().mean().backward()
        for module in (reference,) if steps_itself else (reference, model):
            torch.optim.SGD(module.parameters(), RATE).step()
            module.zero_grad()
    for mine, whole in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(mine, whole)
        assert_same_on_all_ranks(mine)


def optimizers_inside_backward():
    for wrap in (lambda model: model, disthooks.HookRegistry().compile):
        for micro_batches in (1, 2):
            model, reference = model_and_reference()
            for parameter in model.parameters():
                parameter.register_post_accumulate_grad_hook(step_every(micro_batches))
            assert_trains_alike(wrap(model), model, reference, micro_batches, steps_itself=True)
    model, reference = model_and_reference()
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": RATE})
    assert_trains_alike(model, model, reference, steps_itself=True)


def step_every(count):
    calls = []

    def step(parameter):
        calls.append(None)
        if len(calls) % count == 0:
            parameter.data -= RATE * parameter.grad
            parameter.grad = None

    return step


@pytest.mark.parametrize("size", [2, 3])
def test_an_optimizer_inside_backward_steps_on_the_average(size):
    on_ranks(optimizers_inside_backward, size)


def swapped_parameters():
    torch.__future__.set_swap_module_params_on_conversion(True)
    for wrap in (lambda model: model, disthooks.HookRegistry().compile):
        model, reference = model_and_reference()
        model.load_state_dict(copy.deepcopy(reference.state_dict()))
        assert_trains_alike(wrap(model), model, reference)
    model, reference = model_and_reference()
    model.double().float()
    assert_trains_alike(lambda x: model[2](model[0](x).tanh()), model, reference)


def test_swapped_parameters_are_still_averaged():
    on_ranks(swapped_parameters, 3)


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def adapt(model):
    model.requires_grad_(False).insert(0, nn.Linear(4, 4))


def add_where_there_was_none(model):
    model.requires_grad_(False)
    model[1].scale = nn.Parameter(torch.ones(4))
    model[1].register_forward_hook(lambda module, inputs, output: output * module.scale)


def new_parameters():
    def refused(run, name):
        with pytest.raises(RuntimeError, match=f"{name}.* joined the model after data_parallel"):
            run(batches()[0]).sum().backward()

    for change, name in (
        (assign, "2.bias"),
        (adapt, "0.bias"),
        (add_where_there_was_none, "scale"),
    ):
        for wrap in (lambda model: model, disthooks.HookRegistry().compile):
            torch.compiler.reset()
            model, _ = model_and_reference()
            change(model)
            refused(wrap(model), name)


def test_new_parameters_are_refused_though_no_old_one_trains():
    on_ranks(new_parameters, 2)


def parameters_that_slip_in():
    def refused(model, run, name, parameters):
        run(batches()[0]).sum().backward()
        with pytest.raises(RuntimeError, match=f"{name}.* joined the model after data_parallel"):
            torch.optim.SGD(parameters, RATE).step()
        model.zero_grad()

    model, _ = model_and_reference()
    assign(model)
    refused(model, model[0], "0.weight", model.parameters())

    for wrap in (lambda model: model, disthooks.HookRegistry().compile):
        model, reference = model_and_reference()
        assert_trains_alike(wrap(model), model, reference)
        reference.insert(0, copy.deepcopy(model.insert(0, nn.Linear(4, 4))[0]))
        refused(model, wrap(model), "0.bias", model[0].parameters())
        assert_trains_alike(wrap(disthooks.data_parallel(model)), model, reference)

    model, reference = model_and_reference()  # The refusal in backward goes with the next call.
    assign(model)
    with pytest.raises(RuntimeError, match="joined the model after data_parallel"):
        model(batches()[0]).sum().backward()
    model.zero_grad()
    assert_trains_alike(disthooks.data_parallel(model), model, reference)


def test_an_optimizer_does_not_step_on_parameters_that_slipped_in():
    on_ranks(parameters_that_slip_in, 3)


def stand_ins_for_parameters():
    model, reference = model_and_reference()
    x = torch.full((1, 4), float(dist.get_rank()))

    def own_gradient(module):
        call = torch.func.functional_call
        weight = {"0.weight": module[0].weight.detach()}
        return torch.func.grad(lambda weight: call(module, weight, x).sum())(weight)

    torch.testing.assert_close(own_gradient(model), own_gradient(reference))
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), reference(x))
    with torch.inference_mode():
        loaded, _ = model_and_reference()
        assign(loaded)
    with torch.no_grad():
        torch.testing.assert_close(loaded(x), reference(x))

    before = graphs_compiled()
    run = disthooks.HookRegistry().compile(
        lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True
    )
    assert_trains_alike(run, model, reference)
    assert graphs_compiled() - before == 1


def test_stand_ins_for_parameters_raise_no_alarm():
    on_ranks(stand_ins_for_parameters, 2)


def slices():
    for wrap in (lambda run: run, disthooks.HookRegistry().compile):
        model, reference = model_and_reference()
        halves = nn.Sequential(model[:2], model[2:])
        assert_trains_alike(wrap(halves), model, reference)
    assert not hasattr(halves[0], "no_sync")


def copies_of_a_parametrized_model():
    def own_gradients(run, model):
        run(torch.full((1, 4), float(dist.get_rank()))).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    compile_ = disthooks.HookRegistry().compile
    for parametrized_first in (True, False):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        reference = weight_norm(copy.deepcopy(model))
        if parametrized_first:
            model = disthooks.data_parallel(weight_norm(model))
        else:
            model = weight_norm(disthooks.data_parallel(model))
        clone = copy.deepcopy(model)
        mine = own_gradients(compile_(clone), clone)
        torch.testing.assert_close(mine, own_gradients(reference, reference))
        clone.zero_grad(), reference.zero_grad()
        assert_trains_alike(compile_(disthooks.data_parallel(clone)), clone, reference)


def removed_parametrizations():
    def build(nested):
        torch.manual_seed(0)
        layer = parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Tanh())
        return nn.Sequential(layer) if nested else layer, layer

    for wrap in (lambda model: model, disthooks.HookRegistry().compile):
        for nested in (False, True):
            torch.compiler.reset()
            (model, layer), (reference, its_layer) = build(nested), build(nested)
            run = wrap(disthooks.data_parallel(model))
            assert_trains_alike(run, model, reference)
            parametrize.remove_parametrizations(layer, "weight")
            parametrize.remove_parametrizations(its_layer, "weight")
            assert_trains_alike(run, model, reference)

    model = disthooks.data_parallel(weight_norm(nn.Linear(4, 4)))
    x = batches()[0]
    before = model(x)
    parametrize.remove_parametrizations(model, "weight")  # This makes a new parameter.
    with torch.no_grad():
        torch.testing.assert_close(model(x), before)
    with pytest.raises(RuntimeError, match="weight joined the model after data_parallel"):
        model(x).sum().backward()


def scripted_models():
    _, reference = model_and_reference()
    scripted = disthooks.data_parallel(torch.jit.script(copy.deepcopy(reference)))
    assert_trains_alike(scripted, scripted, reference)


@pytest.mark.parametrize("case", [slices, copies_of_a_parametrized_model, removed_parametrizations])
def test_models_made_from_other_models(case):
    on_ranks(case, 2)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_a_scripted_model():
    on_ranks(scripted_models, 2)


def traced_backward(flag):
    model, _ = model_and_reference()
    setattr(torch._dynamo.config, flag, True)
    for compile_ in (disthooks.HookRegistry().compile, torch.compile):
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="turn off Dynamo's compiled_autograd"):
            compile_(lambda x: model(x).sum().backward())(batches()[0])
            assert compile_ is torch.compile  # With no hooks, we hear of it only now.
            torch.optim.SGD(model.parameters(), RATE).step()


@pytest.mark.parametrize("flag", ["compiled_autograd", "trace_autograd_ops"])
def test_a_traced_backward_is_refused(flag):
    if not hasattr(torch._dynamo.config, flag):
        pytest.skip(f"this torch has no {flag}")
    on_ranks(traced_backward, 2, flag)
