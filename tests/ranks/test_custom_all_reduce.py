import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import comms
from comms import fbgemm
from comms.dispatch.choice import choose
from comms.spec import Spec
from comms.transport import custom_all_reduce
from comms.transport.backend import Backend
from tests.helpers import cpu_only, on_ranks, outcomes


def switched_on(ranks):
    if dist.get_rank() in ranks:
        os.environ[custom_all_reduce.SWITCH] = "1"
    comms.init_comms()
    x = torch.arange(1040).remainder(9).bfloat16()
    with torch.profiler.profile() as profile:
        for part in (x, x[1:1025], x[:1030]):
            assert torch.equal(comms.all_reduce(part), 2 * part)
    return any("car_allreduce" in event.key for event in profile.key_averages())


def test_it_is_used_only_where_it_can_be():
    if usable := torch.cuda.device_count() >= 2:
        pytest.importorskip("fbgemm_gpu.experimental.gen_ai")
    assert on_ranks(switched_on, 2, [0, 1]) == [usable] * 2


def test_all_ranks_must_ask_for_it():
    for outcome in outcomes(switched_on, 2, [1]):
        assert isinstance(outcome.error, comms.RankMismatchError)
        assert f"rank 1  {{'dp': 2}} with {custom_all_reduce.SWITCH}=1" in str(outcome.error)


@pytest.mark.parametrize(
    ("dtype", "op", "numel", "ranks", "taken"),
    [
        (torch.bfloat16, "sum", 528, 2, True),
        (torch.bfloat16, "sum", 520, 2, False),
        (torch.bfloat16, "sum", 0, 2, False),
        (torch.bfloat16, "sum", 768, 3, False),
        (torch.bfloat16, "sum", 52_428_736, 8, True),
        (torch.bfloat16, "sum", 52_428_800, 8, False),
        (torch.bfloat16, "avg", 512, 2, False),
        (torch.float16, "sum", 512, 2, False),
    ],
)
def test_its_limits(dtype, op, numel, ranks, taken):
    assert (custom_all_reduce.why_not(dtype, op, numel, ranks) is None) == taken


class Kernels:
    """Stands in for the CUDA kernels, over Gloo. It refuses the calls in which they could race."""

    def __init__(self, error, warp):
        self.error, self.warp, self.calls = error, warp, []

    def car_tensor(self):
        return torch.ones(4096, dtype=torch.bfloat16)

    def car_ipc_handle(self, buffer):
        return torch.tensor([dist.get_rank(), buffer.data_ptr()])

    def car_init(self, rank, size, barrier, barriers, buffer, buffers):
        assert not barrier.any()
        for mine, handles in ((barrier, barriers), (buffer, buffers)):
            assert [handle[0] for handle in handles] == list(range(size))
            assert handles[rank][1] == mine.data_ptr()
        self.buffer = buffer

    def one_shot_car_allreduce(self, result, value):
        assert (value.data_ptr(), value.numel() % (8 * self.warp)) == (self.buffer.data_ptr(), 0)
        self._sum("one", result, value)

    def two_shot_car_allreduce(self, result, value):
        assert self.calls[-1:] != ["two"]
        self._sum("two", result, self.buffer[: value.numel()].copy_(value.view(-1)))

    def _sum(self, name, result, value):
        self.calls.append(name)
        dist.all_reduce(result.view(-1).copy_(value.view(-1)))
        result += self.error


def with_stand_ins(wrong_rank, warp):
    rank, size = dist.get_rank(), dist.get_world_size()
    kernels = Kernels(error=int(rank == wrong_rank), warp=warp)
    fbgemm.custom_all_reduce_kernels = lambda: kernels
    dist.get_backend_config = lambda: "cuda:nccl"
    cuda = {
        name: mock.Mock() for name in ("current_stream", "synchronize", "can_device_access_peer")
    }
    cuda["get_device_properties"] = lambda device: mock.Mock(warp_size=warp)
    with mock.patch.multiple(torch.cuda, is_current_stream_capturing=lambda: False, **cuda):
        buffers = custom_all_reduce.set_up(torch.device("cuda", rank))
        backend, used = Backend(dist.group.WORLD, gloo=False), []
        links = mock.Mock(backend=backend, peer_buffers=buffers, shared_memory=None, gloo=False)
        for shape, recorded in (((3, 256), 0), ((3, 32), 0), ((7,), 0), ((2, 256), 1)):
            spec = Spec("all_reduce", "0", size, "cuda", "sum", "same_host", recorded=recorded)
            inputs = [torch.ones(shape).bfloat16()]
            kernels.calls.clear()
            outcome = choose(spec, links, inputs).all_reduce(inputs, "sum", 0, 0)
            (total,) = outcome if kernels.calls else outcome.work.wait() and outcome.finish()
            assert torch.equal(total, torch.full(shape, size))
            used.append(" ".join(kernels.calls))
    return used


@cpu_only
@pytest.mark.parametrize(
    ("size", "wrong_rank", "warp", "used"),
    [
        (2, None, 32, ["one", "two one", "", ""]),
        (2, None, 64, ["two one", "two one", "", ""]),  # 768 values are not whole warps.
        (4, None, 32, ["two one", "two one", "", ""]),  # One-shot would differ between the ranks.
        (3, None, 32, [""] * 4),
        (2, 1, 32, [""] * 4),
    ],
)
def test_set_up_and_the_choice_of_kernel(size, wrong_rank, warp, used):
    assert on_ranks(with_stand_ins, size, wrong_rank, warp) == [used] * size


def test_an_average_that_it_leaves_to_nccl_is_divided_and_then_summed():
    nccl = mock.Mock(rank=lambda: 0, size=lambda: 2)
    transport = custom_all_reduce.CustomAllReduce(Backend(nccl, False, True), buffers=None)
    transport.all_reduce([torch.ones(16), torch.ones(16)], "avg", 0, 0)
    (terms,), options = nccl.allreduce.call_args.args
    assert options.reduceOp == dist.ReduceOp.SUM
    assert terms.eq(0.5).all()
