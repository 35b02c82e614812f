"""One training step on each rank, against eager steps on every rank's batch."""

import torch
import torch.distributed as dist
import transformers

import disthooks
from tests.compat.architectures import ARCHITECTURES
from tests.sharded import whole

RANKS = 2
# Of a tensor's norm. The second is of the norm of all of them, for those that are zero in theory.
TOLERANCE, FLOOR = 1e-3, 1e-5
WAYS = {
    "eager": lambda model: model,
    "stock": torch.compile,
    "disthooks": lambda model: disthooks.HookRegistry().compile(disthooks.data_parallel(model)),
    "sharded": lambda model: disthooks.HookRegistry().compile(
        disthooks.data_parallel(model, shard=True)
    ),
    "kept": lambda model: disthooks.HookRegistry().compile(
        disthooks.data_parallel(model, shard=True, reshard_after_forward=False)
    ),
}
OURS = ("disthooks", "sharded", "kept")


def step(architecture, way, rank):
    """The outputs and the gradients of a new model, on the batch of `rank`."""
    torch.manual_seed(0)
    model = architecture.build()
    run = WAYS[way](model)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    torch.manual_seed(1 + rank)
    output = run(**architecture.batch())
    output.loss.backward()
    outputs = {name: value.detach() for name, value in output.items() if torch.is_tensor(value)}
    gradients = {
        name: whole(torch.zeros_like(p) if p.grad is None else p.grad)
        for name, p in parameters.items()
    }
    return outputs, gradients


def require_close(what, actual, expected):
    assert actual.keys() == expected.keys(), f"{what}s {list(actual)}, not {list(expected)}"
    total = torch.stack([value.norm() for value in expected.values()]).norm()
    assert 0 < total < torch.inf, f"the eager {what}s have the norm {total}"
    for name, value in expected.items():
        error, size = (actual[name] - value).norm(), value.norm()
        allowed = TOLERANCE * size + FLOOR * total
        assert error <= allowed, f"{what} {name} is off by {error:.2g} in {size:.2g}"


def compare(name, way):
    """Runs on each rank. Returns the number of graphs that it compiled."""
    transformers.logging.set_verbosity_error()
    architecture, rank = ARCHITECTURES[name], dist.get_rank()
    eager = [step(architecture, "eager", each) for each in range(RANKS)]
    outputs, gradients = step(architecture, way, rank)
    if way not in OURS:
        for gradient in gradients.values():
            dist.all_reduce(mean := gradient.contiguous() / RANKS)
            gradient.copy_(mean)
    means = {key: sum(theirs[key] for _, theirs in eager) / RANKS for key in eager[0][1]}
    require_close("output", outputs, eager[rank][0])
    require_close("gradient", gradients, means)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
