"""Finds the gradients that differ between the replicas, from checksums of their bits.

Autograd does not see every write to `.grad`, and most writes, such as clipping, leave the replicas
equal. So the ranks compare the values themselves, in one all-reduce of four integers.
"""

from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.plan import digest
from comms.compat import autograd
from comms.dispatch.eager import CallOptions, call_for
from comms.errors import RankMismatchError
from comms.shapes import memory_order
from comms.text import name_ranks
from comms.transport.backend import objects_from_all
from comms.watch.source import Source

_OPTIONS = CallOptions(source=Source(library="data_parallel, before gradients are used"))
_NAMES = ("the checksum of the gradients",)
_INTEGERS = {1: torch.int8, 2: torch.int16}
_ROW = 1021  # It is odd, so a change to the sign or the exponent of every value cannot cancel out.
_DIFFER = (
    "disthooks: the replicas of a data_parallel model have different gradients. Something other "
    "than a backward pass has written to .grad: average what it writes over the ranks"
)


def has_peers(group_name: str) -> bool:
    group = compat.group_named(group_name)
    return group.size() > 1 and dist.get_backend(group) != "fake"


@torch.no_grad()
def differing(parameters: Mapping[str, Tensor], group_name: str) -> set[str]:
    """The names of those whose gradients must be averaged. All ranks of the group call this.

    The host of a GPU cannot learn them without waiting. There the device stops with an error.
    """
    group, device = compat.group_named(group_name), next(iter(parameters.values())).device
    names = digest(*parameters) >> 1
    with_gradients = digest([each.grad is None for each in parameters.values()]) >> 1
    values = _checksum(parameters.values(), device) + with_gradients
    mine = torch.stack([torch.full_like(values, names), values])
    both = torch.cat([mine, ~mine])
    call = call_for(both, "max", group, None, _NAMES, _OPTIONS)
    highest, inverted_lowest = call.start([both]).result()[0].view(2, 2)
    same_names, same_values = highest == ~inverted_lowest
    if device.type != "cpu":
        autograd.assert_on_device(same_values | ~same_names, _DIFFER)
        return set()
    return set() if same_values else _one_by_one(parameters, group)


def _one_by_one(parameters: Mapping[str, Tensor], group: dist.ProcessGroup) -> set[str]:
    """Ranks may have divided the optimizer's work, and so have other parameters."""
    mine = {
        name: None if each.grad is None else int(_checksum([each], each.device))
        for name, each in parameters.items()
    }
    ranks = dist.get_process_group_ranks(group)
    by_rank = dict(zip(ranks, objects_from_all(mine, group), strict=True))
    found = set()
    for name in sorted({name for sums in by_rank.values() for name in sums}):
        if len({sums[name] for sums in by_rank.values() if name in sums}) == 1:
            continue
        if lacking := [rank for rank, sums in by_rank.items() if sums.get(name) is None]:
            raise RankMismatchError(
                f"the replicas have different gradients for {name}, which cannot be averaged "
                f"because the optimizer has none on {name_ranks(lacking)}. Something other than a "
                "backward pass has written to `.grad`: have it do the same on all ranks"
            )
        found.add(name)
    return found


def _checksum(parameters: Iterable[Tensor], device: torch.device) -> Tensor:
    """Integer sums wrap around, so the result does not depend on the order of the additions."""
    sums = [torch.zeros(1, dtype=torch.int32, device=device)]
    for parameter in parameters:
        if parameter.grad is None:
            continue
        gradient = compat.local_part(parameter.grad).to_dense().resolve_conj().resolve_neg()
        if not (weight := compat.local_part(parameter)).is_contiguous():
            gradient = gradient.permute(memory_order(weight))
        flat = gradient.contiguous().as_strided((gradient.numel(),), (1,))
        bits = flat.view(_INTEGERS.get(flat.itemsize, torch.int32))
        rows = len(bits) // _ROW
        if rows:
            sums.append(bits[: rows * _ROW].view(rows, _ROW).sum(1, dtype=bits.dtype).to(device))
        sums.append(bits[rows * _ROW :].to(device))
    joined = torch.cat(sums).long()
    return (joined * torch.arange(1, 2 * len(joined), 2, device=device)).sum()
