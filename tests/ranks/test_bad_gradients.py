"""What a profiled job says of its first NaN, and of gradients that are far too large."""

import itertools
import math
import os
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import disthooks
from comms.agreement import monitor
from comms.job import state
from disthooks.cli.report import report_on
from tests.attached import attach
from tests.helpers import as_under_run, cpu_only, messages_logged, needs_fbgemm, on_ranks, torchrun
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


class Net(nn.Module):
    """The gradient of `gain` alone is scaled by the second argument."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 8)
        self.gain = nn.Parameter(torch.ones(12))

    def forward(self, x, factor):
        return self.second(self.first(x)).square().mean() + (self.gain * factor).mean()


def make(style):
    """The model, and what a step must do between its backward pass and the optimizer's step."""
    net, size = Net(), dist.get_world_size()
    if style == "nccl":
        take_gloo_for_nccl()
    as_under_run()
    if style in ("ddp", "nccl", "int8"):
        passes = "default,compress:min_kb=0" if style == "int8" else "default"
        return attach(DistributedDataParallel(net, gradient_as_bucket_view=True), passes), None
    if style == "graph":
        return disthooks.HookRegistry().compile(disthooks.data_parallel(net)), None
    if style == "hand":
        return net, lambda: [dist.all_reduce(each.grad) for each in net.parameters()]
    shape = (size,) if style == "fsdp" else (2, 2)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    if style == "tp":
        plan = {"first": ColwiseParallel(), "second": RowwiseParallel()}
        mesh = parallelize_module(net, mesh["b"], plan) and mesh["a"]
    return attach(fully_shard(net, mesh=mesh)), None


def train_on_rank(folder, style, factors, inputs, scales):
    """`factors` and `inputs` scale `gain`'s gradient and the batch, by step (from 1) and rank."""
    os.environ["DISTHOOKS_PROFILE"], monitor.TICK = str(folder), 0.1
    with messages_logged() as messages:
        model, average = make(style)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
        scaler = torch.amp.GradScaler("cpu", enabled=scales)
        torch.manual_seed(dist.get_rank() // (1 + (style == "tp")))
        for step in range(1, 1 + max(14, len(factors) // 3 + 2)):
            key = (step, dist.get_rank())
            x, factor = torch.randn(16, 8) * inputs.get(key, 1), torch.tensor(factors.get(key, 1.0))
            scaler.scale(model(x, factor)).backward()
            average and average()
            # Metrics are summed too. They are uneven, and one is 0/0 in the first step.
            dist.all_reduce(torch.tensor([1e6 ** (key == (8, 0)), math.nan if step == 1 else 9.0]))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            time.sleep(0.03)
        time.sleep(1.5)
        dist.barrier()
        state.close(None)
    return [each for each in messages if not re.search("attached to|only watched|late:", each)]


def train(folder, ranks, style, factors=None, inputs=None, scales=False):
    """Gives what was logged, and the report."""
    by_rank = on_ranks(train_on_rank, ranks, folder, style, factors or {}, inputs or {}, scales)
    return [each for own in by_rank for each in own], next(report_on(folder, None, None, None))


@pytest.mark.parametrize(
    ("style", "ranks"),
    [
        *(("ddp", 3), ("nccl", 3), ("graph", "aab"), ("fsdp", 3), ("hsdp", "aabb")),
        pytest.param("int8", 3, marks=needs_fbgemm),
    ],
)
def test_the_first_nan_is_named(style, ranks, tmp_path, shared_graphs):
    (text,), report = train(tmp_path, ranks, style, {(5, 1): math.nan})
    expected = (
        "first NaN came in step 5, in the gradient of gain, before averaging, on rank 1 alone"
    )
    assert expected in text and expected in report.split("\n\n")[1]


def train_in_two_passes(folder, loop, bad_pass, factor):
    """Each step has two backward passes. In a GAN, each has its own model and optimizer."""
    os.environ["DISTHOOKS_PROFILE"], monitor.TICK = str(folder), 0.1
    with messages_logged() as messages:
        models = [make("ddp")[0] for _ in range(2)] if "gan" in loop else [make("ddp")[0]] * 2
        optimizers = [torch.optim.SGD(each.parameters(), 1e-6) for each in models]
        scaler = torch.amp.GradScaler("cpu", enabled="scaled" in loop)
        for step, number in itertools.product(range(1, 9), range(2)):
            is_bad = (step, number, dist.get_rank()) == (4, bad_pass, 1)
            loss = models[number](torch.randn(16, 8), torch.tensor(factor if is_bad else 1.0))
            scaler.scale(loss).backward()
            if "stops" in loop and (step, number) == (4, bad_pass):
                break
            if number or "gan" in loop:
                "unseen" in loop or scaler.step(optimizers[number])
                optimizers[number].zero_grad()
            number and scaler.update()
        time.sleep(1.5)
        dist.barrier()
        state.close(None)
    return [each for each in messages if "gain" in each]


@pytest.mark.parametrize(
    ("loop", "bad_pass", "factor", "when"),
    [
        *(("gan", 0, math.nan, "step 4"), ("gan", 1, math.nan, "step 4")),
        *(("gan that stops", 1, math.nan, "step 4"), ("gan", 1, 1e4, "step 4")),
        *(("scaled gan", 1, 1e4, "step 4"), ("accumulates", 0, 1e4, "step 4")),
        ("unseen optimizer", 0, 1e4, "sum 7 of its group (no optimizer's step has been seen)"),
    ],
)
def test_steps_of_two_passes_count_as_in_a_log(loop, bad_pass, factor, when, tmp_path):
    by_rank = on_ranks(train_in_two_passes, 3, tmp_path, loop, bad_pass, factor)
    (text,) = (each for own in by_rank for each in own)
    assert f"in {when}, " in text and "rank 1 " in text and "such steps" not in text


def test_without_names_the_source_line_is_given(tmp_path):
    (text,), _ = train(tmp_path, 3, "hand", {(1, 2): math.inf})
    line = r"in the input of all_reduce on '0' at test_bad_gradients.py:\d+"
    assert re.search(
        rf"first infinity came in step 1, {line}, before averaging, on rank 2 alone", text
    )


@pytest.mark.parametrize(
    ("style", "ranks", "bad", "who"),
    [
        ("ddp", 3, range(3), "on all ranks"),
        ("hsdp", 4, range(4), "on all ranks"),
        ("fsdp", 3, (0, 2), "on ranks 0, 2, and on no other"),
    ],
)
def test_several_ranks_have_it(style, ranks, bad, who, tmp_path):
    (text,), _ = train(tmp_path, ranks, style, {(3, rank): math.nan for rank in bad})
    assert "step 3" in text and who in text


def test_a_rank_that_got_it_from_its_tensor_parallel_peer_is_not_named(tmp_path):
    (text,), _ = train(tmp_path, 4, "tp", inputs={(4, 3): math.nan})
    assert re.search(r"step 4, in the gradient of \w+\.weight.* on rank 3 alone", text), text
    assert "Earlier in that step, it was in the input of all_reduce on 'b'" in text


@pytest.mark.parametrize("style", ["ddp", "graph", "hand"])
def test_the_overflows_of_a_grad_scaler_say_nothing(style, tmp_path, shared_graphs):
    overflows = dict.fromkeys(((1, 0), (2, 0), (3, 1), (9, 2)), 1e38)
    logged, report = train(tmp_path, 3, style, overflows, scales=True)
    assert logged == [] and "bad value" not in report


def test_a_nan_that_no_loss_scale_cures_is_named(tmp_path):
    for_ever = {
        (step, rank): math.nan if rank == 1 else 1.0 for step in range(4, 80) for rank in range(3)
    }
    # The step that is skipped ahead of it counts, as it does in a training log.
    (text,), _ = train(tmp_path, 3, "ddp", for_ever | {(1, 0): 1e38}, scales=True)
    assert "step 4, in the gradient of gain" in text and "rank 1 alone" in text


@pytest.mark.parametrize(("style", "ranks"), [("ddp", 3), ("nccl", 3), ("hsdp", 4), ("graph", 3)])
def test_a_rank_that_is_always_the_outlier(style, ranks, tmp_path, shared_graphs):
    logged, report = train(tmp_path, ranks, style, {(step, 1): 1e4 for step in (3, 6, 7, 10, 12)})
    assert re.search(r"in step 3, rank 1 had a gradient norm [\d,]+ times its peers'", logged[0])
    assert "most of all in the gradient of gain" in logged[0] and len(logged) <= 2
    assert "so far it was rank 1, which points to its hardware" in logged[-1]
    assert "In all 5 such steps so far it was rank 1," in report


def test_one_stray_outlier_does_not_hide_the_pattern(tmp_path):
    """The last step counts too, and so does a finite value whose square is not."""
    usual = {(step, 1): 1e4 for step in (5, 6, 8, 10)}
    _, report = train(tmp_path, 3, "ddp", {(2, 2): 1e4, **usual, (14, 1): 1e25})
    assert "in step 5, rank 1 had" in report and "In 5 of the 6 such steps so far" in report
    assert "bad value" not in report


def test_outliers_on_different_ranks_point_to_the_data(tmp_path):
    logged, report = train(tmp_path, 3, "hand", {(step, step % 3): 1e4 for step in (2, 4, 6, 11)})
    assert "the rank has varied among ranks 0-2, which points to the data" in logged[-1]
    assert "In 4 such steps" in report


def test_a_step_that_is_large_on_all_ranks_or_small_on_some_is_no_outlier(tmp_path):
    quiet = {(7, rank): 0.0 for rank in (0, 1)}
    assert train(tmp_path, 3, "ddp", {(4, r): 1e4 for r in range(3)} | quiet, quiet)[0] == []


SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(1, 9):
    x = torch.ones(4) * (float("nan") if (step, dist.get_rank()) == (6, 2) else 1)
    model(x).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
"""


def test_a_script_that_stops_at_its_first_nan_still_hears_where_it_began(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    job = ("-m", "disthooks", "run", "--profile", "out", "train.py")
    log = torchrun(3, *job, cwd=tmp_path, status=1).stderr
    expected = "step 6, in the gradient of weight, before averaging, on rank 2 alone"
    assert log.count(expected) == 1, log
    assert expected in next(report_on(tmp_path / "out", None, None, None))
