"""The meshes and placements of sharded parameters, as FSDP2 makes them."""

from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard

from disthooks.compat.private import StridedShard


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
