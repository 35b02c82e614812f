"""The insides of DTensor: meshes and placements as FSDP2 makes them, and its storage."""

import operator
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from disthooks.compat import private


def joined(group: dist.ProcessGroup, inner: DeviceMesh) -> DeviceMesh | None:
    """A mesh of `group` and then `inner`. None unless both are dimensions of one named mesh."""
    root: Any = inner._get_root_mesh()
    for name in root.mesh_dim_names or ():
        if name not in (inner.mesh_dim_names or ()) and root.get_group(name) is group:
            return DeviceMesh._concatenate([root[name], inner])
    return None


def rows_within(pieces: int) -> Placement:
    """Shards the rows that are left to a rank once later dimensions have made `pieces` of them."""
    return private.StridedShard(0, split_factor=pieces) if pieces > 1 else Shard(0)


def set_values(tensor: DTensor, new: DTensor) -> None:
    """What `tensor.data = new` leaves undone."""
    tensor._local_tensor, tensor._spec = new._local_tensor.detach(), new._spec


def is_detached_view(picked: DTensor, source: DTensor) -> bool:
    """Whether indexing gave what counts as a view, but had to gather a copy for it."""
    memories = (each._local_tensor.untyped_storage() for each in (picked, source))
    return picked._is_view() and operator.is_not(*memories)


without_overrides = private.without_overrides
