"""launch/ring_all_gather.py against eager, and rings that a pass builds otherwise."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.tensor import Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import disthooks
from launch.ring_all_gather import ring_all_gather
from tests.helpers import all_gather, cpu_only, graphs_compiled, on_ranks

pytestmark = cpu_only


def with_ring():
    """Also returns the kinds of collective that each phase ends up with."""
    hooks, kinds = disthooks.HookRegistry([ring_all_gather, "default"]), {}

    def note(graph, ctx):
        kinds.setdefault(ctx.phase, []).extend(part.collective.kind for part in ctx.parts())

    hooks.register(note, after="overlap")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    return hooks, kinds


def along_rows():
    size = dist.get_world_size()

    def program(x, w, bias):
        whole = all_gather(x, size)
        columns = torch.cat(all_gather(x * 2, size).chunk(size), 1)  # Its pieces are no rows.
        return whole @ w, torch.addmm(bias, whole, w), whole + 1, columns @ w.repeat(size, 1)

    hooks, kinds = with_ring()
    compiled = hooks.compile(program)
    torch.manual_seed(dist.get_rank())
    for rows in (5, 9):
        inputs = torch.randn(rows, 8), torch.randn(8, 4), torch.randn(4)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        torch.testing.assert_close(compiled(*inputs), program(*inputs))
    assert sorted(kinds["inference"]) == ["all_gather", *["permute"] * (size - 1)]
    assert graphs_compiled() == 1


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8, bias=False)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def sequence_parallel_mlp():
    """DTensor gathers the tokens, which are dimension 1: for `up` forward, and `down` backward."""
    size = dist.get_world_size()
    torch.manual_seed(0)
    plan = {
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallelize_module(Mlp(), init_device_mesh("cpu", (size,)), plan)
    torch.manual_seed(dist.get_rank())

    def step(forward, x):
        y = forward(x)
        gradients = torch.autograd.grad(y, [x, *model.parameters()], x.detach())
        return y + 0, gradients[0] + 0, [each.to_local() for each in gradients[1:]]

    for batch, lengths in ((2, (5, 7)), (1, (4,))):
        hooks, kinds = with_ring()
        compiled = hooks.compile(model)
        for length in lengths:
            x = torch.randn(batch, length, 8, requires_grad=True)
            if len(lengths) > 1:
                torch._dynamo.mark_dynamic(x, 1)
            torch.testing.assert_close(step(compiled, x), step(model, x))
        ring = [*["permute"] * (size - 1), "reduce_scatter"]
        assert kinds == {"forward": ring, "backward": ring}
        assert graphs_compiled() == 1


def order_with_symbolic_sizes():
    size, x = dist.get_world_size(), torch.ones(5, 8)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = with_ring()[0].compile(lambda x, w: all_gather(x * 2, size) @ w.T)
    _, (code,) = run_and_get_code(compiled, x, torch.ones(4, 8))
    words = re.findall(r"= torch.ops.comms.(?:permute\.(s)tart|(w)ait)|kernels\.(m)m", code)
    assert "".join(map("".join, words)) == "smw" * (size - 1) + "m"


def all_checks():
    along_rows()
    sequence_parallel_mlp()
    order_with_symbolic_sizes()


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_the_ring_equals_eager(hosts):
    on_ranks(all_checks, hosts)


def without_relays(graph, ctx):
    """Each rank sends its piece to each peer itself, and so uses the results in its own order."""
    for part in ctx.parts("all_gather"):
        size, me, arrived = part.collective.group_size, part.collective.group_rank, [part.input]
        for step in range(1, size):
            to = [(place + step) % size for place in range(size)]
            arrived.append(ctx.emit("permute", part.input, like=part, to=to))
        ctx.replace(part, ctx.call(torch.cat, [arrived[(me - at) % size] for at in range(size)]))


def gathered_without_relays():
    compiled = disthooks.HookRegistry([without_relays, "default"]).compile(all_gather)
    return compiled(torch.full((1,), dist.get_rank()), 3).tolist()


def test_ranks_may_use_the_results_of_permutes_in_different_orders():
    assert on_ranks(gathered_without_relays, 3) == [[0, 1, 2]] * 3
