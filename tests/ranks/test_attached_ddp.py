"""`hooks.attach` on DDP, beside the same model without it."""

import copy
import os
import pickle
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import comms
import disthooks
from comms import text
from tests.attached import (
    Net,
    announced,
    assert_alike,
    attach,
    batch,
    calls_made,
    codecs_by_name,
    errors,
    train,
)
from tests.helpers import (
    as_under_run,
    assert_same_on_all_ranks,
    cpu_only,
    messages_logged,
    needs_fbgemm,
    on_ranks,
    outcomes,
    started,
)
from tests.ranks.test_nccl_path import take_gloo_for_nccl

pytestmark = cpu_only


def beside_stock(make=Net, passes="default", tolerance=2e-6, run=train, **options):
    options.setdefault("bucket_cap_mb", 0.05)
    before = started()
    ours, stock = run(attach(DDP(make(), **options), passes)), run(DDP(make(), **options))
    assert_alike(ours, stock, tolerance)
    assert started() > before
    return ours, stock


def accumulate(model, number):
    with model.no_sync():
        model(batch(number + 10)).backward()
    model(batch(number)).backward()


def spare_on_one_rank(model, number):
    model(batch(number), spare=number + dist.get_rank() == 1).backward()


def with_sparse():
    model = Net()
    model.head.weight, model.embed.sparse = nn.Parameter(model.head.weight.clone()), True
    return model


def group_with_one_worker():
    """Gloo's workers share a string for the name of the latest collective, and take no lock.

    The name of a sparse all-reduce is long enough to live on the heap. If another collective ends
    at the same moment, a worker writes to freed memory. PyTorch alone then crashes.
    """
    gloo, create = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_one_worker(self, store, rank, size, **_):
        options = gloo._Options()
        options._devices, options._threads = [gloo.create_device(hostname="127.0.0.1")], 1
        create(self, store, rank, size, options)

    with mock.patch.object(gloo, "__init__", with_one_worker):
        group = dist.new_group()
    assert group._get_backend(torch.device("cpu")).options._threads == 1
    return group


class Complex(Net):
    def __init__(self):
        super().__init__()
        self.phase = nn.Parameter(torch.randn(300, dtype=torch.complex64))

    def forward(self, tokens):
        return super().forward(tokens) * self.phase.abs().mean()


def stepping(step):
    return lambda model: train(model, step)


def options_of_ddp():
    for_sparse = group_with_one_worker()
    for passes in ("default", "default,-same_host", "default,compress:codec=bf16:min_kb=0"):
        same = {"passes": passes, "tolerance": 0.02 if "bf16" in passes else 2e-6}
        for value in beside_stock(**same)[0].values():
            assert_same_on_all_ranks(value)
        beside_stock(**same, gradient_as_bucket_view=True, run=stepping(accumulate))
        beside_stock(**same, find_unused_parameters=True, run=stepping(spare_on_one_rank))
        never = stepping(lambda model, number: model(batch(number), spare=False).backward())
        beside_stock(**same, static_graph=True, run=never)
        skipping = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
        beside_stock(**same, **skipping, run=never)
        beside_stock(with_sparse, **same, process_group=for_sparse)
        beside_stock(Complex, **same)


@pytest.mark.parametrize("ranks", [2, 3, "aabb"])
def test_ddps_options_give_stocks_gradients(ranks):
    on_ranks(options_of_ddp, ranks)


def uneven_inputs():
    for divide in (True, False):

        def run(model, divide=divide):
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
            with model.join(divide_by_initial_world_size=divide):
                for number in range(1 + 2 * dist.get_rank()):
                    optimizer.zero_grad()
                    model(batch(number)).backward()
                    optimizer.step()
            return model.state_dict()

        beside_stock(Normed, run=run, tolerance=1e-5)
        beside_stock(run=run, tolerance=1e-5, find_unused_parameters=True)


def test_ranks_may_run_out_of_data():
    on_ranks(uneven_inputs, 3)


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.blocks.append(nn.BatchNorm1d(9))
        self.register_buffer("flags", 0.3 * dist.get_rank() > torch.rand(3, 5).T)


def steady_step():
    def run(model):
        train(model)
        model.module.flags[dist.get_rank()] = True
        with calls_made() as calls[len(calls)]:
            model(batch(0)).backward()
        return {name: each.float() for name, each in model.named_buffers()}

    calls = {}
    stock = run(DDP(Normed()))
    as_under_run()
    assert_alike(run(attach(DDP(Normed()))), stock, 0)
    assert set(calls[0]) == {"gloo:all_reduce", "gloo:broadcast"}
    assert set(calls[1]) == {"comms::ddp_hook", "comms::broadcast"}


@pytest.mark.parametrize("size", [2, 3])
def test_on_one_host_no_gloo_call_is_left(size):
    on_ranks(steady_step, size)


def pipeline_options():
    def codecs(passes, tolerance=0.03):
        ours, stock = beside_stock(passes=passes, tolerance=tolerance, bucket_cap_mb=25)
        found = codecs_by_name("all_reduce")
        for (_, name), error in errors(ours, stock).items():
            assert (error > 1e-5) == bool(found[name]), name
        return found

    comms.init_comms({"dp": -1, "tp": 1})
    assert set(codecs("default,compress").values()) == {"int8"}  # `tiny` too is within 3%.
    assert {entry.route for entry in announced()} == {"same_host"}
    assert set(codecs("default,compress:group=dp:phase=backward").values()) == {"int8"}
    for option in ("min_kb=1000", "phase=forward", "group=tp"):
        assert set(codecs(f"default,compress:{option}").values()) == {""}
    found = codecs("compress:exclude=head|norm,compress:codec=bf16:exclude=norm")
    assert announced()[-1].route == "backend"
    assert (found["embed.weight"], found["blocks.0.norm.bias"]) == ("bf16", "")
    assert found["blocks.1.up.weight"] == "int8"
    with pytest.raises(ValueError, match="unknown group 'ddp'; did you mean 'dp'"):
        attach(DDP(Net()), "compress:group=ddp")
    before = started()
    assert_alike(train(attach(DDP(Net()), check_ranks=False)), train(DDP(Net())))
    assert started() == before


@needs_fbgemm
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_pipelines_options_reach_it(ranks):
    on_ranks(pipeline_options, ranks)


def pickling():
    model = attach(DDP(Normed()))
    expected = train(model)
    data = pickle.dumps(model)
    assert b"disthooks" not in data
    assert b"comms" not in data
    for twin in (pickle.loads(data), copy.deepcopy(model), attach(copy.deepcopy(model))):
        assert_alike(train(twin), expected)


def test_a_pickle_holds_nothing_of_ours():
    on_ranks(pickling, 2)


def stepping_aside():
    with messages_logged() as said:
        attach(DDP(Net()))
        hooked = DDP(Net())
        hooked.register_comm_hook(None, fp16_compress_hook)
        builtin = DDP(Net())
        builtin._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
        alone = DDP(Net(), process_group=dist.new_subgroups(1)[0])
        for model in (hooked, hooked, builtin, alone):
            train(attach(model))
        take_gloo_for_nccl()
        train(attach(DDP(Net())))
        assert not started()
    return said


def test_it_steps_aside_and_rank_0_says_so_once():
    said, others = on_ranks(stepping_aside, 2)
    assert not others
    assert [line.removeprefix("disthooks: ") for line in said] == [
        "attached to DDP(Net): its gradients travel exactly, by the route same_host. "
        "Ranks are checked",
        "left DDP(Net) alone: it has a communication hook of its own, fp16_compress_hook",
        "left DDP(Net) alone: it has a communication hook of its own, allreduce_hook",
        "left DDP(Net) alone: its process group has one rank",
        "DDP(Net) is only watched: with no codec, gloo is quickest by itself",
    ]


class Overriding(Net):
    """As TorchRec's lookups do. If it `fails`, so does a call after DDP has been made."""

    fails = False

    def __init__(self):
        super().__init__()
        self.register_buffer("rank", torch.zeros(()))

    def named_parameters(self, prefix="", recurse=True, remove_duplicate=True):
        assert remove_duplicate and not self.fails
        return super().named_parameters(prefix, recurse)


def attaching_fails():
    beside_stock(Overriding)
    assert "embed.weight" in codecs_by_name("all_reduce")
    rank, before = dist.get_rank(), started()
    for failing in ([1], range(dist.get_world_size())):
        model, stock = (DDP(Overriding()) for _ in range(2))
        model.module.fails = rank in failing
        with messages_logged() as said:
            text.warn_once.cache_clear()
            attach(model)
        model.module.fails = False
        model.module.rank.fill_(rank)
        assert_alike(train(model), train(stock), 0)
        assert model.module.rank == 0
        failures = [line for line in said if "attaching it failed with AssertionError" in line]
        assert len(failures) == (rank in failing)
    assert started() == before

    model = attach(DDP(Overriding()))
    model.module.fails = True  # Now it is the comparison of weights that fails.
    with messages_logged() as said:
        for number in range(17):
            model(batch(number)).backward()
    assert ["comparing a model's weights between ranks failed" in line for line in said] == [True]


def late_hooks():
    def own(model):
        model.register_comm_hook(None, fp16_compress_hook)

    def built_in(kind):
        return lambda model: model._register_builtin_comm_hook(kind)

    for register in (own, *map(built_in, dist.BuiltinCommHookType.__members__.values())):

        def run(model, register=register):
            train(model)
            register(model)
            before, found = started(), train(model)
            assert started() == before
            with pytest.raises(RuntimeError, match="can only be called once"):
                register(model)
            return found

        beside_stock(run=run, tolerance=0)


def failures_and_late_hooks():
    attaching_fails()
    late_hooks()


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_the_job_goes_on_if_attaching_fails_or_a_hook_comes_late(ranks):
    on_ranks(failures_and_late_hooks, ranks)


def twins():
    hooks, rank = disthooks.HookRegistry(), dist.get_rank()
    models = [DDP(Net()), DDP(Net())]
    for model in models[:: -1 if rank else 1]:
        hooks.attach(model)
    for model in models:
        assert_alike(train(model), train(DDP(Net())))
    assert "embed.weight" in codecs_by_name("all_reduce")
    models = [hooks.attach(DDP(Net())) for _ in range(2)]
    with pytest.raises(comms.RankMismatchError, match=r"(?s)\(DDP model 6\).*another model"):
        models[rank == 1](batch(0)).backward()


@pytest.mark.parametrize("ranks", [2, "aab"])
def test_two_models_of_one_class_are_told_apart(ranks):
    assert [each.error for each in outcomes(twins, ranks)] == [None] * (2 if ranks == 2 else 3)


def test_other_things_are_refused():
    with pytest.raises(ValueError, match="Net has no DDP or FSDP2 module"):
        attach(Net())
    with pytest.raises(TypeError, match=r"takes an nn\.Module, not function"):
        attach(train)


class _Meet(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.barrier(ctx.group)
        return gradient, None


class Experts(nn.Module):
    """Rank 1's first bucket is ready before the ranks meet, and rank 0's only afterwards."""

    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.expert, self.group = nn.Linear(600, 600), nn.Linear(600, 600), group

    def forward(self, tokens):
        x = torch.ones(600, requires_grad=True)
        return self.last(_Meet.apply(x if dist.get_rank() else self.expert(x), self.group)).sum()


def meeting_in_backward():
    group = dist.new_group()
    beside_stock(lambda: Experts(group), find_unused_parameters=True)


def test_a_bucket_that_is_ready_early_does_not_block_another_group():
    on_ranks(meeting_in_backward, 2, timeout=60)


def compiled():
    hooks = disthooks.HookRegistry()
    expected = train(DDP(Net()))
    for model in (attach(torch.compile(DDP(Net()))), attach(DDP(hooks.compile(Net())))):
        before = started()
        found = train(model)
        assert_alike(dict(zip(expected, found.values(), strict=True)), expected, 1e-4)
        assert started() > before
    assert "blocks.0.tiny" in codecs_by_name("all_reduce")
    assert not any("_orig_mod" in name for name in codecs_by_name("all_reduce"))


def test_compiled_inside_and_outside():
    on_ranks(compiled, 2)


def going_wrong(how):
    odd = dist.get_rank() == 1
    model = DDP(Net())
    if not (odd and how == "unattached"):
        attach(model, "default,compress:codec=bf16" if odd and how == "codec" else "default")
    disthooks.HookRegistry().compile(abs)  # From here on, each rank answers its peers.
    train(model, steps=2)
    if odd:
        os.kill(os.getpid(), signal.SIGKILL)
    train(model)


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("codec", comms.RankMismatchError, "as bf16 of "),
        ("unattached", comms.RankMismatchError, "attached on all ranks or on none"),
        ("death", comms.PeerError, "rank 1 died"),
    ],
)
def test_faults_are_named(how, kind, words):
    first, _, last = outcomes(going_wrong, 3, how, grace=12)
    for error in (first.error, last.error):
        assert isinstance(error, kind)
        assert words in str(error)


def _near_the_limit_of_float16():
    model = attach(DDP(nn.Linear(4, 1, bias=False).half()))
    model(torch.full((1, 4), 40000.0).half()).sum().backward()
    assert model.module.weight.grad.tolist() == [[pytest.approx(40000, rel=2e-3)] * 4]


@pytest.mark.parametrize("ranks", [2, "ab", "abc", "aabb"])
def test_an_average_of_float16_does_not_overflow(ranks):
    on_ranks(_near_the_limit_of_float16, ranks)


def _outlives_its_group():
    def make():
        torch.manual_seed(0)
        return DDP(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)))

    def step(model, number):
        model(x).square().sum().backward()

    x, ours, unused, stock = torch.randn(5, 3) + dist.get_rank(), attach(make()), make(), make()
    assert_alike(train(ours, step), train(stock, step))
    dist.destroy_process_group()
    assert_alike(train(ours, step), train(stock, step))
    assert_alike(train(attach(unused), step), train(stock, step))
    time.sleep(0.5)  # Freeing a Gloo group deadlocks while its thread still needs the GIL.


def test_a_model_goes_on_after_its_group_is_destroyed():
    on_ranks(_outlives_its_group, 2, timeout=60)
