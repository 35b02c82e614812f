"""Starting an asynchronous collective never waits for other ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import comms
import disthooks
from comms import compat
from comms.dispatch import bound
from comms.dispatch.eager import CallOptions, call_for
from tests import modelled_gpu
from tests.helpers import all_reduce, c10d, cpu_only, on_ranks

pytestmark = cpu_only


def in_turn(work):
    """Each rank does `work` only once the rank before it has done its own."""
    rank, token = dist.get_rank(), torch.zeros(1)
    if rank:
        dist.recv(token, rank - 1)
    result = work()
    if rank + 1 < dist.get_world_size():
        dist.send(token, rank + 1)
    return result


def start_in_turn():
    size, rank = dist.get_world_size(), dist.get_rank()
    x = torch.arange(size * 50_000.0) % 64
    total = x * size + size * (size - 1) // 2
    expected = {
        "all_reduce": total,
        "reduce_scatter": total.chunk(size)[rank],
        "all_gather": torch.cat([x + peer for peer in range(size)]),
    }
    for kind, codec in [(kind, codec) for kind in expected for codec in (None, "bf16")] * 2:

        def start(kind=kind, codec=codec):
            mine, op = x + rank, "" if kind == "all_gather" else "sum"
            call = call_for(mine, op, None, codec, (), CallOptions(kind))
            started = [call.start([mine], asynchronous=True) for _ in range(2)]
            mine.zero_()  # The collective is done with it on return.
            return started

        started = in_turn(start)
        assert comms.all_reduce(torch.ones(1)) == size  # It keeps its place behind them.
        for each in reversed(started):
            torch.testing.assert_close(each.result()[0], expected[kind], rtol=0.01, atol=0)


@pytest.mark.parametrize("hosts", ["aa", "aaa", "abc", "aabb", "abb"])
def test_ranks_may_start_one_after_another(hosts):
    on_ranks(start_in_turn, hosts, timeout=120)


@torch.library.custom_op("tests::pass_on", mutates_args=["token"])
def pass_on(token: torch.Tensor, sends: bool) -> None:
    dist.send(token, 0) if sends else dist.recv(token, 1)


def send_within_a_graph():
    def sender(x, token):
        started = c10d.all_reduce(x, "sum", "0")
        pass_on(token, True)
        return c10d.wait_tensor(started)

    def receiver(x, token):
        pass_on(token, False)
        return all_reduce(x + token)

    program = sender if dist.get_rank() else receiver
    compiled = disthooks.HookRegistry().compile(program)
    for _ in range(3):
        assert compiled(torch.ones(4), torch.full((1,), 5.0 * dist.get_rank())).tolist() == [7] * 4


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_graph_may_send_between_a_start_and_its_wait(hosts):
    on_ranks(send_within_a_graph, hosts, timeout=120)


class Relay(torch.autograd.Function):
    """In backward, rank 1 sends what rank 0 needs before it has any gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if dist.get_rank():
            dist.send(gradient.contiguous(), 0)
            return gradient
        dist.recv(theirs := torch.empty_like(gradient), 1)
        return gradient + theirs


class Chunk(nn.Linear):
    def forward(self, x):
        if dist.get_rank():
            return super().forward(Relay.apply(x.requires_grad_()))
        return Relay.apply(super().forward(x))


def send_in_backward(on_nccl):
    if on_nccl:
        modelled_gpu.install("nccl")
    gradients = []
    for ours in (False, True):
        torch.manual_seed(0)
        model = DistributedDataParallel(Chunk(4, 4))
        if ours:
            model.register_comm_hook(*comms.ddp_hook())
        # Gloo, which stands in for NCCL, blocks the host whenever it is waited for.
        for _ in range(1 if on_nccl else 3):
            model(torch.ones(1, 4)).sum().backward()
        gradients.append(model.module.weight.grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("hosts", "on_nccl"), [("aa", False), ("ab", False), ("aa", True)])
def test_ddp_goes_on_with_its_backward_pass(hosts, on_nccl):
    on_ranks(send_in_backward, hosts, on_nccl, timeout=120)


def two_groups_in_opposite_orders():
    gradients = []
    for ours in (False, True):
        torch.manual_seed(0)
        models = [
            DistributedDataParallel(nn.Linear(4, 4), process_group=dist.new_group()) for _ in "ab"
        ]
        if ours:
            disthooks.HookRegistry().attach(nn.ModuleList(models))
        x = torch.full((1, 4), 1.0 + dist.get_rank())
        for _ in range(2):  # The second step's forward pass has a broadcast, so it keeps one order.
            sum(model(x).sum() for model in models).backward()
        first, second = models[:: 1 if dist.get_rank() else -1]
        second(first(x)).sum().backward()
        gradients.append([model.module.weight.grad for model in models])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("hosts", ["aaa", "ab"])
def test_ranks_may_reach_the_models_of_two_groups_in_either_order(hosts):
    on_ranks(two_groups_in_opposite_orders, hosts, timeout=120)


def unshard_in_turn(on_nccl):
    torch.manual_seed(0)
    weight = (model := nn.Linear(6, 6)).weight.detach().clone()
    if on_nccl:
        compat.is_gloo, compat.is_nccl = lambda *_: False, lambda *_: True
        bound._VOTE_SECONDS = 0.1
    disthooks.HookRegistry().attach(fully_shard(model, mesh=dist.init_device_mesh("cpu", (3,))))
    for _ in range(2):
        in_turn(lambda: model.unshard(async_op=True)).wait()
        assert torch.equal(model.weight, weight)
        model.reshard()


@pytest.mark.parametrize(("hosts", "on_nccl"), [("aaa", False), ("aab", False), ("aaa", True)])
def test_fsdp_prefetches_without_waiting(hosts, on_nccl):
    on_ranks(unshard_in_turn, hosts, on_nccl, timeout=120)
