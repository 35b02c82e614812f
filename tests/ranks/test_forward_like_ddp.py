"""What DDP does in the forward pass: it broadcasts buffers, and reads `no_sync`."""

import contextlib
import copy
import io
import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import disthooks
from tests.helpers import (
    assert_same_on_all_ranks,
    cpu_only,
    graphs_compiled,
    on_ranks,
    started,
)
from tests.ranks.test_like_ddp import Net, batch, loss


class Codebook(nn.Linear):
    """Each call reads its buffers, and then moves them towards this rank's data."""

    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.register_buffer("codes", torch.zeros(4))
        self.register_buffer("seen", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("mix", torch.eye(4))

    def forward(self, x):
        y = super().forward(x + self.codes) @ self.mix
        if self.training:
            self.codes.data.lerp_(x.mean(0), 0.5)
            self.seen = x[:, 0] > 0
        return y


class CallableTwice(DistributedDataParallel):
    """In torch 2.11, DDP's broadcast makes autograd refuse a second call of BatchNorm."""

    def _sync_buffers(self):
        with torch.autograd._unsafe_preserve_version_counter(tuple(self.module.buffers())):
            super()._sync_buffers()


def stateful():
    torch.manual_seed(0)
    return nn.Sequential(Codebook(), nn.BatchNorm1d(4))


def trains(run, model, call):
    loss(call(batch(0))).backward()


def accumulates(run, model, call):
    for micro in range(3):
        with run.no_sync() if micro < 2 else contextlib.nullcontext():
            loss(call(batch(micro))).backward()


def calls_twice(run, model, call):
    loss(call(batch(1)) * call(batch(2))).backward()


def evaluates(run, model, call):
    model.eval()
    for _ in range(2):  # DDP broadcasts for the first only.
        with torch.no_grad():
            output = call(batch(3))
        model[0].codes.data += 1 + dist.get_rank()
    model.train()
    return output


def labels_its_own_batches(run, model, call):
    with torch.no_grad():
        before = call(batch(1))
    output = call(batch(2))
    with torch.no_grad():
        after = call(batch(3))
    loss(output - before - after).backward()


def evaluates_on_the_first_rank(run, model, call):
    model.eval()
    with torch.inference_mode():
        alone = model if isinstance(run, DistributedDataParallel) else call
        output = alone(batch(4)) if dist.get_rank() == 0 else None
    model.train()
    return output


def evaluates_a_checkpoint(run, model, call):
    evaluates_on_the_first_rank(run, model, call)
    model.load_state_dict(stateful().state_dict())
    return evaluates(run, model, call)


def assert_same_state(mine, theirs, where):
    def state(model):
        return model.state_dict(), [each.grad for each in model.parameters()]

    torch.testing.assert_close(
        state(mine), state(theirs), rtol=1e-3, atol=1e-3, msg=lambda text: f"{where}: {text}"
    )


def buffers_like_ddp():
    hooks = disthooks.HookRegistry()
    for how in (lambda model: model, lambda model: hooks.compile(model, fullgraph=True)):
        mine, theirs = disthooks.data_parallel(stateful()), stateful()
        ddp, call = CallableTwice(theirs), how(mine)
        how(copy.deepcopy(mine))(batch(0))  # The code of a plain copy must not serve the model.
        for job in (
            *(trains, trains, accumulates, calls_twice, evaluates),
            *(trains, evaluates_on_the_first_rank, trains, evaluates),
            *(trains, evaluates_a_checkpoint, trains, labels_its_own_batches, trains),
        ):
            mine.zero_grad(), theirs.zero_grad()
            torch.testing.assert_close(job(call, mine, call), job(ddp, theirs, ddp))
            assert_same_state(mine, theirs, job.__name__)
        before = started()
        for _ in range(2):
            mine.zero_grad()
            trains(call, mine, call)
        assert started() - before == 6  # A step has a broadcast, a bucket and a copy.

    def twice(model, x):
        return loss(model(x) * model(x + 1))

    compiled, before = hooks.compile(twice, fullgraph=True), graphs_compiled()
    mine, theirs = disthooks.data_parallel(stateful()), stateful()
    ddp = CallableTwice(theirs)
    for step in range(3):
        compiled(mine, batch(step)).backward(), twice(ddp, batch(step)).backward()
        assert_same_state(mine, theirs, "twice in a graph")
    assert graphs_compiled() - before == 1

    for reentrant in (False, True):  # The model itself is never called.
        parts = disthooks.data_parallel(nn.ModuleList(stateful()))
        optimizer = torch.optim.SGD(parts.parameters(), 0.1)
        x = parts[0](batch(0))
        loss(checkpoint(parts[1], x, use_reentrant=reentrant)).backward()
        optimizer.step()
        for buffer in parts.buffers():
            assert_same_on_all_ranks(buffer)


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_buffers_follow_ddps_rule(ranks):
    on_ranks(buffers_like_ddp, ranks)


def evaluations_send_nothing():
    """The generator's last call has no backward pass of its own, as in a GAN."""
    outputs = []
    for wrap in (CallableTwice, disthooks.data_parallel):
        generator, critic = wrap(stateful()), wrap(stateful())
        loss(generator(batch(0))).backward()
        loss(critic(generator(batch(1)).detach())).backward()
        if wrap is disthooks.data_parallel:
            dist.barrier()
            dist.destroy_process_group()
        with torch.no_grad():
            outputs.append(generator.eval()(torch.ones(4, 4)))
    torch.testing.assert_close(*outputs)


@cpu_only
def test_an_evaluation_needs_no_other_rank():
    on_ranks(evaluations_send_nothing, "aab")


def strided_buffer():
    model = nn.Linear(4, 4)
    model.register_buffer("one", (torch.arange(4.0) + dist.get_rank())[::2][:1])
    return disthooks.data_parallel(model).one.tolist()


def test_a_buffer_of_one_value_may_have_any_stride():
    assert on_ranks(strided_buffer, 2) == [[0]] * 2


def no_sync_like_ddp():
    def block(run, local):
        return run.no_sync() if local else contextlib.nullcontext()

    def step(run, call, forwards, backward):
        outputs = []
        for number, local in enumerate(forwards):
            with block(run, local):
                outputs.append(loss(call(batch(number))))
        with block(run, backward):
            sum(outputs).backward()

    hooks, before = disthooks.HookRegistry(), graphs_compiled()
    for how in (
        lambda model: model,
        hooks.compile,
        lambda model: hooks.compile(lambda x: model(x), fullgraph=True),
    ):
        mine, theirs = disthooks.data_parallel(Net()), Net()
        ddp, call = DistributedDataParallel(theirs), how(mine)
        for calls in (1, 2):
            for *forwards, backward in itertools.product((True, False), repeat=calls + 1):
                mine.zero_grad(), theirs.zero_grad()
                step(mine, call, forwards, backward), step(ddp, ddp, forwards, backward)
                assert_same_state(mine, theirs, (forwards, backward))
    assert graphs_compiled() - before == 2

    def local_forward(run):
        with run.no_sync():
            return loss(run(x))

    mine.zero_grad(), theirs.zero_grad()
    x = batch(0)
    hooks.compile(local_forward)(mine).backward(), local_forward(ddp).backward()
    assert_same_state(mine, theirs, "no_sync in compiled code")


def with_experts(marks):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(Codebook(), nn.Linear(4, 4 + dist.get_rank()))  # Their sizes differ.
    marks(model, ["0.codes", "1.weight", "1.bias"])
    return model


def ignored_like_ddp():
    marks = DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    for how in (lambda model: model, disthooks.HookRegistry().compile):
        mine, theirs = disthooks.data_parallel(with_experts(marks)), with_experts(marks)
        for run in (how(mine), DistributedDataParallel(theirs)):
            optimizer = torch.optim.SGD(run.parameters(), 0.01)
            for step in range(3):
                optimizer.zero_grad()
                loss(run(batch(step))).backward()
                optimizer.step()
        assert_same_state(mine, theirs, "experts")
    with pytest.raises(ValueError, match=r"1\.bias is in the model's _ddp_params"):
        disthooks.data_parallel(with_experts(marks), shard=True)
    model = Net()
    fully_shard(model.b)
    marks(model, ["b.weight"])
    loss(disthooks.data_parallel(model)(batch(0))).backward()
    assert_same_on_all_ranks(model.a.weight.grad)


def copies_are_plain():
    """Each rank makes a different number of them, so none may communicate."""
    torch.manual_seed(0)
    model = disthooks.data_parallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).eval()
    expected = model(x := batch(0))
    if dist.get_rank() == 1:
        assert b"disthooks.parallel" not in pickle.dumps(model)
        torch.save(model, file := io.BytesIO())
        copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
        copies += [torch.export.export(model, (x,), strict=s).module() for s in (False, True)]
        copies += [torch.jit.script(model)] if hasattr(torch.jit, "script") else []
        for each in (*copies, model.forward):
            torch.testing.assert_close(each(x), expected)
    dist.barrier()


def forward_passes_like_ddp():
    for case in (no_sync_like_ddp, ignored_like_ddp, copies_are_plain):
        torch.compiler.reset()
        case()


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_no_sync_and_ignored_parameters(ranks):
    on_ranks(forward_passes_like_ddp, ranks)
