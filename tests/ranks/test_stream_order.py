"""The GPU branches of the transports and of training, on a model of CUDA's streams and memory."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from comms import compat, fbgemm
from comms.dispatch.bound import bind
from comms.dispatch.communicator import communicator_for
from comms.job import state
from comms.spec import Spec
from comms.training import ddp
from comms.transport import custom_all_reduce
from comms.transport.base import Transfer, then
from comms.watch.gradients import Gradients
from tests import modelled_gpu
from tests.attached import announced, calls_made
from tests.helpers import as_under_run, cpu_only, needs_fbgemm, on_ranks, relative_error, started
from tests.ranks.test_custom_all_reduce import Kernels
from tests.sharded import whole
from tests.stream_model import RACE, USE_AFTER_FREE, Event, Gpu

pytestmark = [cpu_only, needs_fbgemm]
# Two ranks swap their rows, and three take two hops. Then come even hosts and uneven ones.
SETUPS = [
    *(("nccl", hosts) for hosts in ("aa", "aaa", "aabb", "aba")),
    ("gloo", "aaa"),
]
# test_stream_order_of_passes.py has the other two.
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
TOLERANCES = {"": 1e-5, "int8": 0.03}
GRADIENTS = "default,compress:min_kb=0"
WEIGHTS_TOO = f"{GRADIENTS},compress:min_kb=0:phase=forward"
BUCKETS = "bucket:max_mb=0.02,same_host,overlap"
LOSSY_BUCKETS = f"{BUCKETS},compress:min_kb=0,compress:min_kb=0:phase=forward"


def _run_cases(backend, hosts, cases):
    gpu, found = modelled_gpu.install(backend), []
    for case in cases:
        with gpu.watching():
            case(gpu)
        found.append(gpu.take_findings())
    if len(set(hosts)) > 1:  # A failed trial would have switched the route off.
        assert any(communicator_for("0", "cpu", plain).links.hierarchy for plain in (False, True))
    return found


def findings(backend, hosts, *cases):
    """For each case, what the model finds on any rank. The cases share one set of ranks."""
    by_rank = on_ranks(_run_cases, hosts, backend, hosts, cases)
    return [sorted({*itertools.chain(*each)}) for each in zip(*by_rank, strict=True)]


def assert_clean(backend, hosts, *cases):
    found = zip(cases, findings(backend, hosts, *cases), strict=True)
    lines = [f"{case}: {kind}: {text}" for case, each in found for kind, text in each]
    assert not lines, "\n".join(lines)


def kinds_in(found):
    return {kind for kind, _ in found}


def use_on_a_side_stream(gpu, waits_first=True, waits_after=True, records=False):
    main, side, x = gpu.current_stream(), gpu.Stream(), torch.ones(4)
    if waits_first:
        side.wait_stream(main)
    with gpu.stream(side):
        x.sum()
    if waits_after:
        main.wait_stream(side)
    if records:
        gpu.record_stream(x, side)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, set()),
        ({"waits_first": False}, {RACE}),
        ({"waits_after": False}, {USE_AFTER_FREE}),
        ({"waits_after": False, "records": True}, set()),
        ({"waits_first": False, "records": True}, {RACE}),
    ],
)
def test_the_rules_of_the_model(options, expected):
    with (gpu := Gpu()).watching():
        use_on_a_side_stream(gpu, **options)
    assert kinds_in(gpu.take_findings()) == expected


@pytest.mark.parametrize(("written", "expected"), [(slice(2, 4), set()), (slice(1, 3), {RACE})])
def test_a_write_races_only_with_a_read_of_the_same_bytes(written, expected):
    with (gpu := Gpu()).watching():
        x, side = torch.ones(4), gpu.Stream()
        side.wait_stream(gpu.current_stream())
        with gpu.stream(side):
            x[:2].sum()
        x[written].zero_()
    assert kinds_in(gpu.take_findings()) == expected


def compiled_without_a_wait(gpu):
    with gpu.stream(gpu.Stream()):
        result = torch.compile(lambda x: x * 2)(torch.ones(4))
    result.sum()


def test_the_model_sees_the_kernels_that_inductor_generates():
    (found,) = findings("nccl", "a", compiled_without_a_wait)
    assert RACE in kinds_in(found)


def values_of_all_ranks(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(dist.get_world_size(), *shape, generator=generator)


class Collective:
    """Started as a compiled graph starts it. An odd number makes a bucket of several tensors."""

    def __init__(self, kind, codec, number):
        rank, size = dist.get_rank(), dist.get_world_size()
        shapes = [(size * 4, 256)]
        if number % 2 and kind != "all_to_all":
            shapes = [(size * 5, 67), (size * 3,)]
        everyone = [values_of_all_ranks(number, *shape) for shape in shapes]
        self._tolerance = TOLERANCES[codec]
        self._expected = [self._result_of(kind, each, rank, size).tolist() for each in everyone]
        op = "avg" if "reduce" in kind else ""
        bound = bind(str(Spec(kind, "0", size, "cpu", op, "same_host", codec)))
        inputs = [each[rank].clone() for each in everyone]
        donated = (1 << len(inputs)) - 1 if kind == "all_reduce" and number >= 2 else 0
        splits = [4] * 2 * size if kind == "all_to_all" else []
        self.pending = bound.communicator.track(bound.start(inputs, splits, donated))
        if not donated:  # The graph may use their memory for something else.
            for each in inputs:
                each.zero_()

    @staticmethod
    def _result_of(kind, everyone, rank, size):
        if kind == "all_gather":
            return everyone.flatten(0, 1)
        if kind == "all_to_all":
            return everyone.chunk(size, 1)[rank].flatten(0, 1)
        return everyone.mean(0) if kind == "all_reduce" else everyone.mean(0).chunk(size)[rank]

    def finish(self):
        results, self.pending = self.pending.result(), None
        for result, expected in zip(results, self._expected, strict=True):
            assert relative_error(result, torch.tensor(expected)) < self._tolerance
            result.zero_()


def blocking(start, gpu):
    for number in range(4):
        start(number).finish()


def overlapped(start, gpu):
    started = [start(number) for number in range(4)]
    for place in (1, 0, 3, 2):
        started[place].finish()


def from_two_streams(start, gpu):
    """As under FSDP2, neither caller ever waits for the other."""
    first, second = gpu.Stream(), gpu.Stream()
    for number, caller in enumerate([first, first, second, second, first]):
        with gpu.stream(caller):
            start(number).finish()


def finished_on_another_stream(start, gpu):
    starter = gpu.Stream()
    for number in range(4):
        with gpu.stream(starter):
            collective = start(number)
        collective.finish()


def beside_other_users_of_the_streams(start, gpu):
    """PyTorch hands out the 32 streams of a pool in turn, so other code may be given ours."""
    for number in range(2):
        start(number).finish()
        gpu.allocate_on_every_stream()


def case(schedule, kind, codec):
    return functools.partial(schedule, functools.partial(Collective, kind, codec))


@pytest.mark.parametrize(("backend", "hosts"), SETUPS)
def test_collectives(backend, hosts):
    schedules = (
        blocking,
        overlapped,
        from_two_streams,
        finished_on_another_stream,
        beside_other_users_of_the_streams,
    )
    cases = itertools.starmap(case, itertools.product(schedules, KINDS, TOLERANCES))
    assert_clean(backend, hosts, *cases)


def shares_as_first_and_later_steps(counts, gpu):
    communicator, rank = communicator_for("0", "cpu"), dist.get_rank()
    first, later = communicator.links.backend, communicator.links.later_backend
    everyone, device = values_of_all_ranks(0, sum(counts)), torch.device("cpu")

    def run_of(values, cuts):
        return [each.clone() for each in values.tensor_split(cuts)]

    def reduce_and_gather(cuts):
        targets = run_of(torch.zeros(sum(counts)), cuts)
        reduced = first.reduce_shares(run_of(everyone[rank], cuts), counts, "avg", 0)
        return then(reduced, lambda mine: later.gather_shares(targets, mine[0], counts, 0), device)

    def gather_and_reduce(cuts):
        mine = everyone.mean(0).split(counts)[rank].clone()
        gathered = first.gather_shares(run_of(torch.zeros(sum(counts)), cuts), mine, counts, 0)
        return then(gathered, lambda run: later.reduce_shares(run, counts, "avg", 0), device)

    mean = everyone.mean(0)
    for start, expected in (
        (reduce_and_gather, mean),
        (gather_and_reduce, mean.split(counts)[rank]),
    ):
        for pending in [communicator.track(start(cuts)) for cuts in (1, 3, 1)]:
            torch.testing.assert_close(torch.cat(pending.result()), expected)


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_even_uneven_and_empty_shares(backend):
    counts = ([32, 32, 32], [40, 7, 19], [0, 50, 0])
    cases = (functools.partial(shares_as_first_and_later_steps, each) for each in counts)
    assert_clean(backend, "aaa", *cases)


def queued_at_the_start(gpu):
    Collective("all_reduce", "int8", 0).finish()
    main, nccl = gpu.current_stream(), communicator_for("0", "cpu").links.backend.backend
    before = len(nccl.backlogs)
    pending = Collective("all_reduce", "int8", 0).pending
    hops = len(nccl.backlogs) - before
    assert main.behind(nccl.stream) == hops >= 2
    (side,) = (each for each in gpu.streams if each is not nccl.stream and main.behind(each))
    assert side.priority < 0
    (result,) = pending.result()
    assert len(nccl.backlogs) == before + hops
    assert gpu.owner_of(result) is main


def test_all_hops_are_queued_at_the_start_and_the_model_waits_for_none():
    assert_clean("nccl", "aaa", queued_at_the_start)


def in_a_cuda_graph(gpu):
    Collective("reduce_scatter", "int8", 0).finish()  # The set-up cannot be recorded.
    with mock.patch.object(compat, "is_recording", return_value=True):
        for kind in KINDS:
            case(from_two_streams, kind, "int8")(gpu)
        collective = Collective("reduce_scatter", "int8", 0)
        others = [each for each in gpu.streams if each is not gpu.current_stream()]
        clocks = [each.clock for each in others]
        collective.finish()
    assert [each.clock for each in others] == clocks


def test_in_a_cuda_graph_a_side_stream_gets_no_wait_after_it_is_joined():
    assert_clean("nccl", "aba", in_a_cuda_graph)


def custom_all_reduces(gpu):
    fbgemm.custom_all_reduce_kernels = lambda: Kernels(error=0, warp=32)
    torch.cuda.get_device_properties = lambda device: mock.Mock(warp_size=32)
    torch.cuda.current_stream, torch.cuda.synchronize = gpu.current_stream, gpu.synchronize
    torch.cuda.is_current_stream_capturing = lambda: False
    buffers = custom_all_reduce._buffers = custom_all_reduce.Buffers(torch.device("cpu"))
    communicator = communicator_for("0", "cpu")
    transport = custom_all_reduce.CustomAllReduce(communicator.links.backend, buffers)
    # The one-shot kernel takes the first length, two-shot the second, and NCCL the third.
    for length, caller in itertools.product((256, 48, 7), (gpu.Stream(), gpu.Stream())):
        with gpu.stream(caller):
            outcome = transport.all_reduce([torch.ones(length).bfloat16()], "sum", 0, 0)
            assert isinstance(outcome, list) == (length != 7)
            assert communicator.finish(outcome)[0].eq(2).all()


def test_the_custom_all_reduce_on_two_streams():
    assert_clean("nccl", "aa", custom_all_reduces)


class Layer(nn.Linear):
    """Dynamo does not start compiling in a module of torch's own."""

    def forward(self, x):
        return x @ self.weight.T


def layers():
    """No number of ranks here divides all of their lengths."""
    torch.manual_seed(0)
    widths = (48, 67, 48, 50, 67, 48)
    return nn.Sequential(*(Layer(*pair, bias=False) for pair in itertools.pairwise(widths)))


def train(model, codec, forward=None, steps=2):
    """Steps with an optimizer, beside a plain model that takes the batches of all ranks."""
    reference, rank = layers(), dist.get_rank()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (model, reference)]
    for step in range(steps):
        x = values_of_all_ranks(step, 4, 48)
        (forward or model)(x[rank]).backward(x[rank])
        reference(x).backward(x / len(x))
        pairs = zip(model.parameters(), reference.parameters(), strict=True)
        error = max(relative_error(whole(ours.grad), plain.grad) for ours, plain in pairs)
        assert error < TOLERANCES[codec]
        assert not codec or error > TOLERANCES[""], "nothing was encoded"
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def data_parallel(shard, passes, gpu):
    model = disthooks.data_parallel(layers(), shard=shard)
    if passes is None:
        return train(model, "")
    torch.compiler.reset()
    train(model, "int8" * ("compress" in passes), disthooks.HookRegistry(passes).compile(model))


@pytest.mark.parametrize(("backend", "hosts"), SETUPS[1:])
def test_data_parallel(backend, hosts):
    pipelines = [None, LOSSY_BUCKETS]
    if hosts == "aaa" and backend == "nccl":  # Without a codec, the hosts make no difference.
        pipelines.append(BUCKETS)
    both = itertools.product((False, True), pipelines)
    assert_clean(backend, hosts, *(functools.partial(data_parallel, *each) for each in both))


def kept_weights(passes, gpu):
    model = disthooks.data_parallel(layers(), shard=True, reshard_after_forward=False)
    torch.compiler.reset()
    run = model if passes is None else disthooks.HookRegistry(passes).compile(model)

    def in_two_parts(x):
        """The first part adds nothing to the gradients, but they take the path of `no_sync`."""
        with model.no_sync():
            run(x).backward(torch.zeros_like(x))
        return run(x)

    train(model, "" if passes is None else "int8", in_two_parts, steps=3)


@pytest.mark.parametrize(("backend", "hosts"), SETUPS[1:])
def test_kept_weights(backend, hosts):
    assert_clean(
        backend, hosts, *(functools.partial(kept_weights, p) for p in (None, LOSSY_BUCKETS))
    )


def attached_ddp(gpu):
    model = DistributedDataParallel(layers(), bucket_cap_mb=0.01)
    train(disthooks.HookRegistry(GRADIENTS).attach(model), "int8", steps=3)


def ddp_hook(codec, gpu, **options):
    model = DistributedDataParallel(layers(), **{"bucket_cap_mb": 0.01, **options})
    (state, hook), used = comms.ddp_hook(codec or None), set()

    def checked(state, bucket):
        future, content = hook(state, bucket), tuple(map(id, bucket.parameters()))
        # On NCCL, a step that was left for later could land in a CUDA graph. Only a bucket's first
        # use waits, and DDP makes new buckets for its second step.
        assert future.done() or content not in used or communicator_for("0", "cpu", True).links.gloo
        used.add(content)
        return future

    model.register_comm_hook(state, checked)
    train(model, codec, steps=3)


def a_bucket_of_several_shares(gpu):
    with mock.patch.object(ddp, "usual_bucket", return_value=8 << 10):
        ddp_hook("int8", gpu, bucket_cap_mb=25)


def fsdp(passes, gpu, prefetches=False, async_op=False):
    model = layers()
    for each in (*model[:3], model):
        fully_shard(each)
    model._set_unshard_async_op(async_op)
    for each, following in itertools.pairwise(model[:3] if prefetches else ()):
        each.set_modules_to_forward_prefetch([following])
    disthooks.HookRegistry(passes).attach(model)
    train(model, "int8" * ("compress" in passes))


@pytest.mark.parametrize(("backend", "hosts"), SETUPS)
def test_ddp(backend, hosts):
    exact = functools.partial(ddp_hook, "")
    views = functools.partial(ddp_hook, "int8", gradient_as_bucket_view=True)
    assert_clean(backend, hosts, attached_ddp, exact, views, a_bucket_of_several_shares)


@pytest.mark.parametrize(("backend", "hosts"), SETUPS)
def test_fsdp(backend, hosts):
    # The last two weights travel together, and one of them stays exact.
    mixed = f"{GRADIENTS}:exclude=4.*,compress:min_kb=0:phase=forward:exclude=4.*"
    cases = [
        functools.partial(fsdp, GRADIENTS),
        functools.partial(fsdp, mixed, prefetches=True),
        functools.partial(fsdp, WEIGHTS_TOO, prefetches=True, async_op=True),
    ]
    if hosts == "aaa":
        cases.append(functools.partial(fsdp, "default"))
    assert_clean(backend, hosts, *cases)


def replicas(gpu):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    model = layers()
    for each in (*model[:3], model):
        fully_shard(each, mesh=mesh)
    train(disthooks.HookRegistry(GRADIENTS).attach(model), "int8")
    assert any(entry.codec for entry in announced() if entry.kind == "all_reduce")


def test_the_all_reduce_between_replicas():
    assert_clean("nccl", "aabb", functools.partial(fsdp, GRADIENTS), replicas)


def plain_collectives(gpu):
    """PyTorch sends them. We time and check them, and never wait for the device."""

    def steps():
        train(DistributedDataParallel(layers(), bucket_cap_mb=0.01), "", steps=3)
        train(fully_shard(layers()), "")
        dist.all_reduce(torch.ones(3), async_op=True).wait()

    with calls_made() as stock:
        steps()
    as_under_run()
    before, refuse = started(), mock.Mock(side_effect=AssertionError("the host has waited"))
    with (
        mock.patch.object(Event, "synchronize", refuse),
        mock.patch.object(Event, "record", autospec=True, side_effect=Event.record) as marks,
        calls_made() as ours,
    ):
        steps()
    assert ours == stock and started() - before == len(stock) < marks.call_count
    assert not communicator_for("0", "cpu", plain=True).carried


def test_exact_traffic_stays_with_nccl():
    assert_clean("nccl", "aaa", plain_collectives)


def with_a_profile(gpu):
    for schedule in (overlapped, finished_on_another_stream):
        case(schedule, "all_reduce", "int8")(gpu)
    assert communicator_for("0", "cpu").recorder.profile


def with_gradients_measured(model_case, gpu):
    """The model has no event pass. So all norms stay unread, unless something synchronizes."""
    unread = state.current().attachment(Gradients)._unread
    before = len(unread)
    with mock.patch.object(Event, "synchronize", side_effect=AssertionError("it synchronizes")):
        model_case(gpu)
    assert sum(bool(norms.names) for norms, _ in list(unread)[before:]) >= 2


def unhooked_ddp(gpu):
    model = DistributedDataParallel(layers(), bucket_cap_mb=0.01)
    train(disthooks.HookRegistry().attach(model), "", steps=3)


def test_a_profile_keeps_the_order(monkeypatch, tmp_path):
    monkeypatch.setenv("DISTHOOKS_PROFILE", str(tmp_path))
    models = (
        *(attached_ddp, unhooked_ddp, functools.partial(fsdp, "default")),
        functools.partial(data_parallel, False, "default"),
    )
    cases = (functools.partial(with_gradients_measured, each) for each in models)
    assert_clean("nccl", "aba", with_a_profile, *cases)


def buckets_overlap(gpu):
    ddp_hook("", gpu)
    backlogs = communicator_for("0", "cpu", plain=True).links.backend.backend.backlogs
    assert backlogs[-3:] == [1, 1, 1]


def test_a_bucket_of_ddp_starts_while_the_one_before_it_travels():
    assert_clean("nccl", "aa", buckets_overlap)


def mutant(target, replacement, broken_case, gpu):
    with mock.patch(target, replacement):
        broken_case(gpu)


def forget_the_event(queued):
    pass


def drop_the_input(value, work, results):
    return Transfer(work, results)


def record_the_input(value, work, results):
    for stream in torch.cpu.current_stream().gpu.streams:
        value.record_stream(stream)
    return Transfer(work, results)


def finish_without_handing_over(starter, current, outcome, finish):
    return finish()


def protect_only_the_buffers(owner, user, results):
    owner.wait_stream(user)


def protect_only_the_results(owner, user, results):
    for result in results:
        result.record_stream(user)


def test_the_model_sees_inside_the_kernel():
    broken = functools.partial(fsdp, GRADIENTS)
    no_wait = functools.partial(mutant, "tests.stream_model._Work.wait", forget_the_event, broken)
    assert RACE in kinds_in(findings("nccl", "aa", no_wait)[0])


def test_the_model_catches_mutants():
    no_wait = functools.partial(mutant, "comms.dispatch.streams._Queued.wait", forget_the_event)
    sending = functools.partial(mutant, "comms.transport.backend._sending")
    across = functools.partial(mutant, "comms.dispatch.streams.finish_across")
    protect = functools.partial(mutant, "comms.dispatch.streams._protect_memory_of")
    scatters = case(beside_other_users_of_the_streams, "reduce_scatter", "int8")
    gathers = case(beside_other_users_of_the_streams, "all_gather", "int8")
    reduces = case(overlapped, "all_reduce", "int8")
    two_streams = case(finished_on_another_stream, "all_gather", "")
    compiled = functools.partial(data_parallel, False, LOSSY_BUCKETS)
    expected = {
        functools.partial(no_wait, reduces): RACE,
        functools.partial(no_wait, compiled): RACE,
        functools.partial(sending, drop_the_input, reduces): USE_AFTER_FREE,
        functools.partial(sending, drop_the_input, compiled): USE_AFTER_FREE,
        functools.partial(sending, drop_the_input, a_bucket_of_several_shares): USE_AFTER_FREE,
        functools.partial(across, finish_without_handing_over, two_streams): USE_AFTER_FREE,
        functools.partial(protect, protect_only_the_buffers, scatters): USE_AFTER_FREE,
        functools.partial(protect, protect_only_the_results, gathers): USE_AFTER_FREE,
    }
    with_record_stream = functools.partial(sending, record_the_input, reduces)
    *found, cleared = findings("nccl", "aba", *expected, with_record_stream)
    for (broken, kind), each in zip(expected.items(), found, strict=True):
        assert kind in kinds_in(each), broken
    assert not cleared
