"""Compares the replicas' gradients before they are used, and averages those that differ.

Autograd does not see every write to `.grad`, and most writes, such as clipping, leave the replicas
equal. So the ranks compare a checksum of the values, in one all-reduce of four integers.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.plan import digest
from comms.compat import autograd
from comms.dispatch.eager import CallOptions, call_for
from comms.errors import RankMismatchError
from comms.shapes import memory_order
from comms.source import Source
from comms.text import name_ranks, warn
from comms.training.buffers import is_alone
from comms.training.checksums import partial_sums
from comms.training.replicas.gradient import TRACED, GradientState, by_parameter
from comms.transport.backend import objects_from_all

_OPTIONS = CallOptions(source=Source(library="data_parallel, before gradients are used"))
_NAMES = ("the checksum of the gradients",)
_DIFFER = (
    "disthooks: the replicas of a data_parallel model have different gradients. Something other "
    "than a backward pass has written to .grad, or a pass has: average that over the ranks"
)
_AVERAGED_AGAIN = (
    "the replicas had different gradients for {} as they were about to be used, so those are now "
    "averaged once more, with no overlap. Something other than a backward pass wrote different "
    "values to `.grad` on each rank, or a pass of yours gave each rank another result. Whatever "
    "read them before, such as clipping, saw the rank's own values"
)


def check_gradients(parameters: Iterable[Tensor]) -> None:
    """Makes the replicas' gradients equal for the parameters that an optimizer is about to step."""
    by_group = defaultdict(list)
    for state in filter(None, map(by_parameter.get, map(id, parameters))):
        if state.ddp() or state.replica.steps_alone():
            continue
        unseen = state.parameter.grad is not None and not state.replica.has_run_backward
        if unseen and autograd.may_trace_backward():
            raise RuntimeError(TRACED)
        by_group[state.replica.group_name].append(state)
    for name in sorted(by_group.keys() & compat.groups().values()):
        states = sorted(by_group[name], key=lambda each: each.title)
        if any(each.parameter.grad is not None for each in states):
            for replica in () if autograd.is_in_backward() else _by_replica(states):
                replica.before_step()
            make_equal(states)


def make_equal(states: Sequence[GradientState]) -> None:
    """Averages those gradients that differ between the ranks. All belong to one group."""
    if not states or is_alone(group := compat.group_named(states[0].replica.group_name)):
        return
    _average_again(each for each in states if each.local and each.parameter.grad is not None)
    differing = _differing({each.title: each.parameter for each in states}, group)
    _average_again(each for each in states if each.title in differing)


def _average_again(states: Iterable[GradientState]) -> None:
    for replica, own in _by_replica(states).items():
        if not replica.had_unequal_gradients:
            replica.had_unequal_gradients = True
            warn(_AVERAGED_AGAIN.format(own[0].title))
        for each in own:
            each.local = True
        replica.reducer.average(own)


def _by_replica(states: Iterable[GradientState]) -> dict[Any, list[GradientState]]:
    found = defaultdict(list)
    for each in states:
        found[each.replica].append(each)
    return found


@torch.no_grad()
def _differing(parameters: Mapping[str, Tensor], group: dist.ProcessGroup) -> set[str]:
    """The names of the parameters whose gradients differ. All ranks of the group call this.

    On a GPU, reading the answer would block the host, so the device stops with an error instead.
    """
    device = next(iter(parameters.values())).device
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
    """Compares a checksum for each parameter. Ranks' optimizers may hold different parameters."""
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
    """A checksum of the gradients' bits. Its integer sums do not depend on their order."""
    sums = [torch.zeros(1, dtype=torch.int32, device=device)]
    for parameter in parameters:
        if parameter.grad is None:
            continue
        gradient = compat.local_part(parameter.grad).to_dense().resolve_conj().resolve_neg()
        if not (weight := compat.local_part(parameter)).is_contiguous():
            gradient = gradient.permute(memory_order(weight))
        sums.append(partial_sums(gradient.contiguous()).to(device))
    joined = torch.cat(sums).long()
    return (joined * torch.arange(1, 2 * len(joined), 2, device=device)).sum()
