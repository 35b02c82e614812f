"""What the tests of attached DDP and FSDP2 models share."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from comms.job import state
from disthooks import HookRegistry


class Block(nn.Module):
    """Its lengths are odd, and the gradients of `tiny` are a millionth of their neighbours'."""

    def __init__(self, width=67):
        super().__init__()
        self.up, self.down = nn.Linear(width, 250), nn.Linear(250, width)
        self.tiny = nn.Parameter(torch.randn(width))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh()) + 1e-6 * self.tiny


class Net(nn.Module):
    """The last weight is tied to the first, and `spare` is used only on request."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.spare = nn.Embedding(301, 67), nn.Linear(67, 67)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(67, 301, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, spare=True):
        x = self.blocks(self.embed(tokens))
        return self.head(self.spare(x) if spare else x).float().square().mean()


def batch(step):
    generator = torch.Generator("cpu").manual_seed(100 * step + dist.get_rank())
    return torch.randint(301, (4, 9), generator=generator, device="cpu").to(torch.empty(0).device)


def attach(model, passes="default", **options):
    return HookRegistry(passes, **options).attach(model)


def gradients(model):
    """Whole ones, by name."""
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    whole = {name: g.full_tensor() if isinstance(g, DTensor) else g for name, g in found.items()}
    return {name.removeprefix("module."): g.to_dense().clone() for name, g in whole.items()}


def train(model, step=lambda model, number: model(batch(number)).backward(), steps=3):
    """The gradients of each step, by step and name. The weights stay as they are."""
    seen = {}
    for number in range(steps):
        model.zero_grad()
        step(model, number)
        seen |= {(number, name): value for name, value in gradients(model).items()}
    return seen


def errors(ours, stock):
    assert ours.keys() == stock.keys()
    return {
        key: float(
            (ours[key] * 1.0 - exact * 1.0).abs().max() / (exact * 1.0).abs().max().clamp_min(1e-30)
        )
        for key, exact in stock.items()
    }


def assert_alike(ours, stock, tolerance=2e-6):
    found = errors(ours, stock)
    assert all(error <= tolerance for error in found.values()), found


@contextlib.contextmanager
def calls_made():
    """Yields a list that gains the names of our ops and of Gloo's, from the profiler."""
    names = []
    with torch.profiler.profile() as profile:
        yield names
    names += [
        event.name for event in profile.events() if event.name.startswith(("comms:", "gloo:"))
    ]


def announced():
    """The entries of all collectives that this rank has been checked on."""
    ledgers = state.current().reporter.ledgers.values()
    return [line.entry for each in ledgers for line in each.lines(0, each.cursor)]


def codecs_by_name(kind):
    return {name: e.codec for e in announced() if e.kind == kind for name in e.names}
