"""What the tests of sharded models share."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import comms
import disthooks
from disthooks.graph.collectives import find_collectives
from tests.helpers import relative_error

KEPT = {"reshard_after_forward": False}


class Block(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def stack(depth=3, width=7):
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def flat(tensors):
    return torch.cat([whole(each).flatten() for each in tensors])


def pair(make, group=None, shard=True, **options):
    """A sharded model, and a plain one with the first rank's weights."""
    torch.manual_seed(0)
    reference = make()
    torch.manual_seed(dist.get_rank())
    return disthooks.data_parallel(make(), group, shard=shard, **options), reference


def batches(*shape):
    """One for each rank, the same on all."""
    values = torch.randn(
        dist.get_world_size(), *shape, generator=torch.Generator().manual_seed(7), device="cpu"
    )
    return values.to(torch.get_default_device())


def step_both(run, model, reference, inputs, tolerance=1e-5):
    """One backward pass of `run`, against the mean of the plain model's on every rank's input."""
    model.zero_grad(), reference.zero_grad()
    mine = run(inputs[dist.get_rank()])
    mine.float().square().sum().backward()
    outputs = [reference(each) for each in inputs]
    (sum(each.float().square().sum() for each in outputs) / len(outputs)).backward()
    torch.testing.assert_close(mine, outputs[dist.get_rank()], rtol=10 * tolerance, atol=tolerance)
    for (name, ours), plain in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (ours.grad is None) == (plain.grad is None), name
        if plain.grad is not None:
            assert ours.grad.placements == ours.placements, (name, ours.grad.placements)
            assert relative_error(whole(ours.grad), plain.grad) < tolerance, name


def watched(passes="default"):
    """A registry, and what its graphs hold in the end: lists of collectives by phase."""
    seen = {"forward": [], "backward": [], "inference": []}

    class Watch(disthooks.Instrument):
        def after(self, graph, info):
            latest[info.phase, info.graph_id] = [
                {name: getattr(each, name) for name in facts} for each in find_collectives(graph)
            ]
            seen[info.phase][:] = [
                c for (p, _), cs in latest.items() if p == info.phase for c in cs
            ]

    latest, facts = {}, ("kind", "dtype", "codec", "weights", "parameters", "group_name")
    return disthooks.HookRegistry(passes, instruments=[Watch()]), seen


def named(collectives, what):
    return [name for each in collectives for name in each[what]]


def running(how, model, passes="default"):
    if how == "blocks":
        return nn.Sequential(*map(disthooks.HookRegistry(passes).compile, model))
    ways = {"hooks": disthooks.HookRegistry(passes).compile, "stock": torch.compile}
    return ways.get(how, lambda each: each)(model)


def sent_by(work):
    """The bytes that this rank sends to other hosts meanwhile."""
    world = comms.init_comms()
    before = world.bytes_between_hosts
    work()
    return world.bytes_between_hosts - before
