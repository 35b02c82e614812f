"""Finds the sharded parameters of this process."""

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from comms import compat
from comms.training.replicas.gradient import by_parameter
from disthooks.parallel.sharded.weight import Weight

members: weakref.WeakSet[Any] = weakref.WeakSet()  # the modules of all sharded models
# The hashes of their parameters' meshes. DTensor gives a result any mesh that is equal to its
# operand's, so no one object can stand for them.
mesh_hashes: set[int] = set()
_by_storage: weakref.WeakKeyDictionary[Any, Weight | None] = weakref.WeakKeyDictionary()


def is_on_our_mesh(tensor: object) -> bool:
    return isinstance(tensor, DTensor) and hash(tensor.device_mesh) in mesh_hashes


def sharded_in(module: Any) -> Iterator[tuple[DTensor, Weight]]:
    """The module's own sharded parameters, without those of its children."""
    for name, weight in getattr(module, "_sharded", {}).items():
        parameter = compat.tables_of(module)[0].get(name)
        if isinstance(parameter, DTensor) and parameter.placements == weight.placements:
            yield parameter, weight


def unsharded() -> Iterator[tuple[str, Tensor]]:
    """The parameters in sharded models that nothing averages, with names for an error."""
    seen: set[Any] = set()
    for member in list(members):
        for prefix, module in member.named_modules(seen):
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if id(parameter) not in by_parameter and not is_sharded(parameter):
                    yield f"{name} of {type(member).__name__}", parameter


def is_sharded(parameter: Tensor) -> bool:
    return isinstance(parameter, DTensor) and weight_of(parameter) is not None


def weight_of(shard: Tensor) -> Weight | None:
    """The weight of a parameter or of its local tensor, also after it has got new storage."""
    storage = compat.local_part(shard).untyped_storage()
    if storage not in _by_storage:
        _by_storage[storage] = None
        for parameter, weight in (each for module in list(members) for each in sharded_in(module)):
            _by_storage[compat.local_part(parameter).untyped_storage()] = weight
    return _by_storage[storage]
