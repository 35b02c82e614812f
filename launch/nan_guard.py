"""Raises as soon as a collective gives a NaN or an infinity, and says where it came from."""

import torch
from torch.fx import Graph

from disthooks import PassContext


@torch.library.custom_op("examples::finite", mutates_args=())
def finite(result: torch.Tensor, what: str) -> torch.Tensor:
    if not result.isfinite().all():  # On a GPU, this waits for the device.
        raise FloatingPointError(f"{what} gave a NaN or an infinity")
    return result.clone(memory_format=torch.contiguous_format)


finite.register_fake(lambda result, what: result.new_empty(result.shape))


def nan_guard(graph: Graph, ctx: PassContext) -> None:
    for part in ctx.parts():
        gradient = "".join(f", for the gradient of {name}," for name in part.parameters)
        what = f"the {part.collective.kind} at {part.source or 'an unknown line'}{gradient}"
        ctx.replace(part.result, ctx.call(torch.ops.examples.finite.default, part.result, what))
