"""The insides of DTensor: meshes and placements as FSDP2 makes them, and `.data`."""

import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from disthooks.compat.private import StridedShard

_assignable: weakref.WeakSet[DeviceMesh] = weakref.WeakSet()
_stock_data: Any = Tensor.data


def joined(group: dist.ProcessGroup, inner: DeviceMesh) -> DeviceMesh | None:
    """A mesh of `group` and then `inner`. None unless both are dimensions of one named mesh."""
    root: Any = inner._get_root_mesh()
    for name in root.mesh_dim_names or ():
        if name not in (inner.mesh_dim_names or ()) and root.get_group(name) is group:
            return DeviceMesh._concatenate([root[name], inner])
    return None


def rows_within(pieces: int) -> Placement:
    """Shards the rows that are left to a rank once later dimensions have made `pieces` of them."""
    return StridedShard(0, split_factor=pieces) if pieces > 1 else Shard(0)


def honour_assignments(mesh: DeviceMesh) -> None:
    """`x.data = y` silently leaves a DTensor's values as they were. On this mesh it sets them."""
    _assignable.add(mesh)
    DTensor.data = property(_stock_data.__get__, _assign)  # type: ignore[assignment]


def _assign(tensor: DTensor, new: Tensor) -> None:
    if tensor.device_mesh not in _assignable:
        return _stock_data.__set__(tensor, new)
    if not isinstance(new, DTensor) or _cut(new) != _cut(tensor):
        raise TypeError(
            "`.data` of a sharded tensor takes only a DTensor that is sharded alike. To set "
            "parameters from whole tensors, use the model's load_state_dict"
        )
    _stock_data.__set__(tensor, new)
    tensor._local_tensor, tensor._spec = new._local_tensor.detach(), new._spec


def _cut(tensor: DTensor) -> object:
    return tensor.shape, tensor.device_mesh, tensor.placements
