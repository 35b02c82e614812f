"""How kept weights follow changes to their shards, exactly or as lossy differences."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.helpers import (
    assert_same_on_all_ranks,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    relative_error,
)
from tests.sharded import KEPT, Block, batches, pair, running, sent_by, stack, step_both, whole

pytestmark = pytest.mark.usefixtures("shared_graphs")
LOSSY = "default,compress:codec=int4:phase=forward"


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
