"""How code that is not compiled reads sharded weights.

A weight is gathered once for a module's call, however often that reads it. So a loop whose length
differs between the ranks, as over experts, runs the same collectives on all.
"""

import functools
import threading
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from comms import compat
from comms.shapes import as_bytes
from comms.training.shards import GATHER
from disthooks.parallel.sharded.weight import Weight


def written(name: str) -> RuntimeError:
    return RuntimeError(
        f"the forward pass writes to {name}, which data_parallel has sharded. It would change only "
        "a gathered copy. Make that change outside the forward pass, or keep the tensor in a buffer"
    )


class _Read(NamedTuple):
    weight: Weight
    parameter: DTensor
    gathered: Tensor
    state: object  # of `gathered`, when it was new


def _state(tensor: Tensor) -> object:
    return compat.writes_to(tensor), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[dict[object, _Read]] = []  # the outermost first
        self.differences: list[tuple[str, Tensor]] = []


_running = _Running()


@compat.without_dynamo
def enter() -> None:
    if not _running.calls:
        _running.differences.clear()
    _running.calls.append({})


@compat.without_dynamo
def leave(returned: bool) -> None:
    """Raises if the call has written to a weight, which the next call would not see."""
    reads = _running.calls.pop()
    if not returned:
        return
    for weight, parameter, gathered, state in reads.values():
        if _state(gathered) != state:
            raise written(weight.name)
        # A write through `.data` shows only in the values.
        copy, shard = weight.own_rows(gathered.detach()), compat.local_part(parameter).detach()
        differs = (as_bytes(copy) != as_bytes(shard.contiguous())).any()
        _running.differences.append((weight.name, differs))
    if not _running.calls:  # Reading one waits for a GPU.
        for name, differs in _running.differences:
            if differs:
                raise written(name)


@compat.without_dynamo
def read(parameter: DTensor, weight: Weight) -> Tensor:
    """Outside a forward pass, as in an initializer, it is the parameter itself."""
    calls, tracks = _running.calls, torch.is_grad_enabled()
    recomputing = tracks and compat.is_in_backward()
    if not (calls or recomputing):
        return parameter
    key = (id(parameter), tracks)
    if known := next((call[key] for call in calls if key in call), None):
        return weight.as_read(known.gathered)
    gathered: Tensor = GATHER(parameter.to_local(), weight.named_layout)
    if gathered.requires_grad:
        writes = compat.writes_to(parameter)
        gathered.register_hook(functools.partial(_require_fresh, parameter, weight, writes))
    if calls:
        calls[-1][key] = _Read(weight, parameter, gathered, _state(gathered))
    return weight.as_read(gathered)


def _require_fresh(parameter: Tensor, weight: Weight, writes: int, gradient: Tensor) -> None:
    if compat.writes_to(parameter) != writes:
        raise RuntimeError(
            f"{weight.name} has changed since the forward pass gathered it. A module of a sharded "
            "model must read its weights in each step, and cannot keep one from an earlier step"
        )
