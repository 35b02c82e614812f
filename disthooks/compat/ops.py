"""What an op's schema and tags say about it."""

import functools
from typing import Any

import torch

from disthooks.compat import tracing

_KNOWN_NAMESPACES = {"aten", "prims", "comms", *tracing.COLLECTIVE_NAMESPACES}


@functools.cache
def aten(name: str) -> object | None:
    """The ATen op of this name, if there is one."""
    op = getattr(torch.ops.aten, name, None)
    return op if tracing.name_in_torch_ops(op) else None


def is_unrepeatable(op: object) -> bool:
    """Whether it draws random numbers or reads a file."""
    seeded = torch.Tag.nondeterministic_seeded
    return any(seeded in each.tags or "from_file" in str(each) for each in _overloads(op))


def is_factory(op: object) -> bool:
    """Whether it takes no tensor, so that it can run for real inside the compiler."""
    schemas = (str(each._schema).split("->") for each in _overloads(op))
    return any("Tensor" not in given and "Tensor" in result for given, result, *_ in schemas)


def is_custom(op: object) -> bool:
    return any(each.namespace not in _KNOWN_NAMESPACES for each in _overloads(op))


def runs_on_fake_tensors(op: object) -> bool:
    """Whether its own kernel can run where there is no real tensor."""
    return any(
        "Tensor" not in str(each._schema).split("->")[0]
        or each.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        for each in _overloads(op)
    )


def _overloads(op: object) -> list[Any]:
    packet = getattr(op, "overloadpacket", op)
    return [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
