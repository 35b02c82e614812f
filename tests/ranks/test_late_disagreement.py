"""Ranks that part after their graphs have passed the check."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms import RankMismatchError, compat
from comms.agreement import confirmation, monitor
from comms.agreement.plan import Entry, Plan
from comms.dispatch.check import announce
from comms.dispatch.communicator import communicator_for
from comms.dispatch.eager import CallOptions, call_for
from comms.job import state
from comms.spec import Spec
from tests.helpers import all_reduce, cpu_only, needs_fbgemm, on_ranks, outcomes, torchrun
from tests.ranks.sums import is_odd
from tests.ranks.test_nccl_path import take_gloo_for_nccl


def later(how, passes):
    """Both graphs have passed their check before the ranks part."""
    comms.init_comms(timeout=100)
    hooks = disthooks.HookRegistry(passes)
    total, peak = (
        hooks.compile(lambda x: all_reduce(x), dynamic=True),
        hooks.compile(lambda x: all_reduce(x, "max")),
    )
    x = torch.ones(8)
    for _ in range(3):
        total(x), peak(x)
    started, parted = (
        time.monotonic(),
        {
            "combination": lambda: peak(x),
            "eager": lambda: all_reduce(x),
            "size": lambda: total(x[:6].clone()),
        },
    )
    try:
        parted[how]() if is_odd() else total(x)
        while time.monotonic() - started < 30:
            total(x)
    except RankMismatchError as error:
        return str(error)


@cpu_only
@pytest.mark.parametrize(
    ("how", "passes", "text"),
    [
        ("combination", "default", "collective 6"),
        ("combination", "", "collective 6"),
        ("eager", "default", "uncompiled"),
        ("eager", "", "uncompiled"),
        ("size", "default", "float32[6]"),
        ("size", "", "float32[6]"),
    ],
)
def test_later_disagreements_come_long_before_the_timeout(how, passes, text):
    results = outcomes(later, 2, how, passes)
    for outcome in results[:1] if how == "eager" else results:
        assert text in outcome.result, outcome


def collective(kind, name, numel=64, codec=None):
    x, op = torch.ones(numel * dist.get_world_size()), "" if kind == "all_gather" else "sum"
    return call_for(x, op, None, codec, (name,), CallOptions(kind)).start([x]).result()


def all_to_all(received, sent, codec=""):
    size, communicator = dist.get_world_size(), communicator_for("0")
    entry = Entry("all_to_all", "0", dtype="float32", numel=None, codec=codec)
    plan = PLANS.setdefault((communicator, codec), Plan([entry], "0"))
    announce(plan, communicator, (1, *received, *sent))
    spec = Spec("all_to_all", "0", size, route="same_host", codec=codec, tag=1)
    return torch.ops.comms.all_to_all([torch.ones(sum(sent))], str(spec), [*received, *sent], [])


PLANS = {}


def begin_anew():
    dist.barrier()
    state.close(None)
    dist.barrier()


def swap_each_kind(codecs):
    monitor.TICK = 0.1
    kinds = ("all_reduce", "all_gather", "reduce_scatter")
    others = [(kind, "b", 64, codec) for kind, codec in itertools.product(kinds, codecs)]
    pairs = [((kind, "a", *rest), (kind, name, *rest)) for kind, name, *rest in others]
    # In one hop, in two, and by Gloo's own all-reduce.
    sizes = (64, 65, 1 << 17, (1 << 17) + 1, 1 << 22, (1 << 22) + 1)
    by_size = [("all_reduce", "a", numel) for numel in sizes]
    pairs += [*zip(by_size[::2], by_size[1::2], strict=True), (by_size[0], by_size[-1])]
    for usual, other in pairs:
        collective(*usual), collective(*other)
        dist.barrier()  # A rank that is still in those would get the error there.
        with pytest.raises(RankMismatchError, match="disagree on collective 2"):
            collective(*(other if is_odd() else usual))
        begin_anew()


@cpu_only
@pytest.mark.parametrize("hosts", ["aaa", "ab", "abc", "aabb"])
@pytest.mark.parametrize("codecs", [[None], pytest.param(["int8"], marks=needs_fbgemm)])
def test_a_mismatched_collective_returns_nothing(hosts, codecs):
    on_ranks(swap_each_kind, hosts, codecs)


def expect_one_row_more(codec):
    monitor.TICK = 0.1
    size, rank = dist.get_world_size(), dist.get_rank()
    rows = [300] * size
    all_to_all(rows, rows, codec)
    with pytest.raises(RankMismatchError, match=r"expects \[301"):
        all_to_all([301, *rows[1:]] if is_odd() else rows, rows, codec)
        assert rank != size - 1, "the rank with the wrong splits got a result"
        all_to_all(rows, rows, codec)


@cpu_only
@pytest.mark.parametrize("hosts", ["aaa", "abc"])
@pytest.mark.parametrize("codec", ["", pytest.param("int8", marks=needs_fbgemm)])
def test_splits_that_stop_fitting_return_nothing(hosts, codec):
    on_ranks(expect_one_row_more, hosts, codec)


def swap_twins_with_our_ddp_hook():
    models = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1)) for _ in range(2)]
    for model in models:
        model.register_comm_hook(*comms.ddp_hook())
    for model in models * 2:
        model(torch.ones(1, 4)).sum().backward()
    with pytest.raises(RankMismatchError, match="ddp_hook 2"):
        models[is_odd()](torch.ones(1, 4)).sum().backward()


@cpu_only
@pytest.mark.parametrize("hosts", ["aaa", "ab"])
def test_the_hooks_of_two_ddp_models_are_told_apart(hosts):
    on_ranks(swap_twins_with_our_ddp_hook, hosts)


def swap_behind_an_unknown_backend():
    compat.is_gloo = lambda group, device: False
    collective("all_reduce", "a"), collective("all_reduce", "b")
    with pytest.raises(RankMismatchError, match="disagree on collective 2"):
        collective("all_reduce", "b" if is_odd() else "a")


@cpu_only
def test_no_other_cpu_backend_returns_a_mismatched_value():
    on_ranks(swap_behind_an_unknown_backend, 3)


def step_on_nccl():
    take_gloo_for_nccl()
    monitor.TICK = 0.1
    for how in ("plain", "closure", "compiled", "alone"):
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 1)
        step = (
            torch.compile(optimizer.step, backend="eager") if how == "compiled" else optimizer.step
        )

        def train(name, how=how, weight=weight, step=step):
            def backward():
                weight.grad = collective("all_reduce", name)[0][:1]

            if how == "closure":
                return step(closure=backward)
            backward()
            if how != "alone" or dist.get_rank() == 0:  # Their monitors answer for the others.
                step()

        confirmation._PATIENCE = 0.1 if how == "alone" else 1000
        for name in "abab":
            train(name)
        before = weight.item()
        dist.barrier()
        assert before == -4 * dist.get_world_size() * (how != "alone" or dist.get_rank() == 0)
        if how != "alone" or dist.get_rank() == 0:
            with pytest.raises(RankMismatchError, match="disagree on collective 4"):
                train("b" if is_odd() else "a")
        else:
            train("b" if is_odd() else "a")
        assert weight.item() == before
        dist.barrier()
        state.close(RuntimeError("enough"))
        dist.barrier()


@cpu_only
@pytest.mark.parametrize("size", [2, 3])
def test_on_nccl_no_optimizer_steps_on_a_mismatch(size):
    on_ranks(step_on_nccl, size)


def many_steps_on_nccl():
    take_gloo_for_nccl()
    optimizer, keys = torch.optim.SGD([torch.zeros(1)], 1), []
    confirmation._PATIENCE = 1000
    for step in range(60):
        comms.all_reduce(torch.ones(1))
        optimizer.step()
        if step in (9, 59):
            dist.barrier()
            keys.append(compat.default_store().num_keys())
            dist.barrier()
    return keys


@cpu_only
def test_confirming_steps_leaves_nothing_in_the_store():
    for early, late in on_ranks(many_steps_on_nccl, 3):
        assert late <= early + 2


LAST_STEP = """
import sys, torch, torch.distributed as dist, comms
comms.compat.is_gloo, comms.compat.is_nccl = lambda *_: False, lambda *_: True
ending, log = sys.argv[1], open(sys.argv[2], "a")
world = comms.init_comms() if ending == "world" else dist.init_process_group("gloo")
for op in ("sum", "max", "max" if dist.get_rank() else "sum"):
    comms.all_reduce(torch.ones(8), op)
log.write("never closed\\n")
if ending == "destroy":
    dist.destroy_process_group()
"""


@cpu_only
@pytest.mark.parametrize("ending", ["world", "destroy", "nothing"])
def test_a_mismatch_that_nothing_raised_fails_the_job(ending, tmp_path):
    (script := tmp_path / "job.py").write_text(LAST_STEP)
    result = torchrun(2, script, ending, log := tmp_path / "log", status=1)
    assert "ranks disagree on collective 2" in result.stderr
    assert "never closed" in log.read_text()


def mismatch_in_the_last_step():
    take_gloo_for_nccl()
    with comms.init_comms():
        for op in ("sum", "max", "max" if is_odd() else "sum"):
            comms.all_reduce(torch.ones(8), op)


@cpu_only
def test_closing_the_world_raises_what_no_step_did():
    for outcome in outcomes(mismatch_in_the_last_step, 2):
        assert isinstance(outcome.error, RankMismatchError)
