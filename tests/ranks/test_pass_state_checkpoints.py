"""`PassState`: a resumed run goes on bit for bit, and a wrong checkpoint is refused."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import disthooks
from tests.helpers import ROOT, cpu_only, messages_logged, on_ranks
from tests.stateful import HoldBack, assert_identical, batch, hooked, states_of, two_layers

pytestmark = [cpu_only, pytest.mark.usefixtures("shared_graphs")]
SAMPLE = ROOT / "tests/samples/pass-state-1"


class Run:
    """The loss scale changes in each step."""

    def __init__(self):
        self.model = two_layers()
        self.compiled = hooked(self.model, HoldBack(exact_steps=2))
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        passes = disthooks.PassState(self.compiled)
        self.saved = {"model": self.model, "scaler": self.scaler, "passes": passes}

    def train(self, steps):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        for step in steps:
            torch.manual_seed(10 * step + dist.get_rank())
            self.scaler.scale(self.compiled(batch()).sum()).backward()
            self.scaler.step(optimizer)
            self.scaler.update()
            optimizer.zero_grad()
        return copy.deepcopy(self.model.state_dict()), states_of(self.model)


def save_on_the_way(folder):
    run = Run()
    for first, last in ((0, 1), (1, 4)):  # during the warm-up, and after it
        run.train(range(first, last))
        dcp.save(run.saved, checkpoint_id=folder / f"dcp-{last}")
        own = {name: each.state_dict() for name, each in run.saved.items()}
        torch.save(own, folder / f"{last}-{dist.get_rank()}.pt")
    assert run.model.state_dict().keys() == two_layers().state_dict().keys()
    return run.train(range(4, 6))


def resume(folder):
    ends = []
    for step in (4, 1):
        run = Run()
        dcp.load(run.saved, checkpoint_id=folder / f"dcp-{step}")
        ends.append(run.train(range(step, 6)))
        run = Run()
        for name, saved in torch.load(folder / f"{step}-{dist.get_rank()}.pt").items():
            run.saved[name].load_state_dict(saved)
        ends.append(run.train(range(step, 6)))
    return ends


def test_a_resumed_run_goes_on_bit_for_bit(tmp_path):
    ends = on_ranks(save_on_the_way, 2, tmp_path)
    errors = [states["0.weight", "hold_back.error"][0] for _, states in ends]
    assert not torch.equal(*errors)
    assert_identical(on_ranks(resume, 2, tmp_path), [[end] * 4 for end in ends])


def sample(rank=None):
    """`HoldBack(exact_steps=1)` on `two_layers`, after two steps under a loss scale of 4.

    In the second, each gradient of 0.bias was 1 + rank before it was scaled.
    """
    return torch.load(SAMPLE / f"rank{dist.get_rank() if rank is None else rank}.pt")


def from_the_sample():
    model = two_layers()
    compiled = hooked(model, HoldBack(exact_steps=1))
    disthooks.PassState(model).load_state_dict(sample())
    compiled(batch()).backward(torch.zeros(3, 4))
    # Half of the mean of 1 and 2 was held back, and a third of that is sent now.
    torch.testing.assert_close(model[0].bias.grad, torch.full((4,), 0.25))


def test_the_sample_of_format_1_loads():
    on_ranks(from_the_sample, 2)


def beside_another_scaler():
    """The first step cannot know its scaler, and takes the one that began last."""
    run, other = Run(), torch.amp.GradScaler("cpu")
    run.scaler.scale(torch.ones(())), other.scale(torch.ones(()))
    run.saved["passes"].load_state_dict(
        with_records(lambda record: {"value": torch.tensor(2)} if "warm" in record["name"] else {})
    )
    with messages_logged() as warnings:
        run.train([0])
    assert ["GradScaler that did not take the step" in each for each in warnings] == [True]


def test_a_loaded_state_that_took_the_wrong_scale_is_reported():
    on_ranks(beside_another_scaler, 2)


def with_records(change):
    saved, key = sample(), f"rank{dist.get_rank()}"
    return saved | {key: tuple(record | change(record) for record in saved[key])}


def refused_at_once():
    model = disthooks.data_parallel(two_layers())
    passes = disthooks.PassState(model)
    passes.load_state_dict(sample())
    before = states_of(model)
    for text, saved in {
        "has no format": model.state_dict(),
        "has format 2": sample() | {"format": 2},
        "saved by 3 ranks, but this job has 2": sample() | {"ranks": 3},
        "state of rank., not of rank.": sample(1 - dist.get_rank()),
        "is damaged": with_records(lambda _: {"value": None}),
        "state for other, but the model has no": with_records(lambda _: {"parameter": "other"}),
    }.items():
        with pytest.raises(ValueError, match=text):
            passes.load_state_dict(saved)
        assert_identical(states_of(model), before)
    wider = disthooks.data_parallel(nn.Sequential(nn.Linear(5, 4)))
    with pytest.raises(ValueError, match=r"has shape \[4, 5\], but .* saved for shape \[4, 4\]"):
        disthooks.PassState(wider).load_state_dict(sample())
    for other in (copy.deepcopy(model), disthooks.data_parallel(two_layers(), shard=True)):
        with pytest.raises(ValueError, match="plain, a copy, or has shard=True"):
            disthooks.PassState(other).state_dict()


def refused_by_the_graph():
    model = two_layers()
    compiled, passes = hooked(model, HoldBack(exact_steps=1)), disthooks.PassState(model)
    for text, change in {
        r"is float64\[4.*needs float32\[4": lambda record: {"value": record["value"].double()},
        "has the state x.*passes need hold": lambda record: {"name": f"x{record['name']}"},
    }.items():
        passes.load_state_dict(with_records(change))
        with pytest.raises(ValueError, match=text):
            compiled(batch()).sum().backward()
    passes.clear()
    compiled(batch()).sum().backward()
    assert {name for _, name in states_of(model)} == {"hold_back.warm-up"}
    passes.load_state_dict(sample())
    with messages_logged() as warnings:
        disthooks.HookRegistry().compile(model)(batch()).sum().backward()
    assert ["no pass uses the state hold_back.error" in each for each in warnings] == [True]


def wrong_checkpoints():
    refused_at_once(), refused_by_the_graph()


def test_a_wrong_checkpoint_is_refused():
    on_ranks(wrong_checkpoints, 2)
