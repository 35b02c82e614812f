"""One sharded parameter: how it is cut, and how its pieces make a whole again."""

import copy
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from comms.training.shards import Layout
from disthooks.compat import dtensors
from disthooks.parallel.naming import Catalog


class Weight:
    """The layout of a sharded parameter. It holds no values, so it outlasts loading and copying.

    Dynamo guards on what it reads. It reads no name here, so identical blocks can share a graph.
    """

    def __init__(self, whole: Tensor, group: dist.ProcessGroup, mesh: DeviceMesh) -> None:
        """The first dimension of `mesh` is `group`. Any others are those of tensor parallelism."""
        self.name = ""
        self.label = ""  # the name, with what tells its model from others
        self.catalog: Catalog = {}
        self.group, self.rank, self.mesh = group.group_name, group.rank(), mesh
        self.shape = whole.shape
        self.stride = torch.empty(whole.shape, device="meta").stride()
        self.inner_mesh = whole.device_mesh if isinstance(whole, DTensor) else None
        self.inner_placements = getattr(whole, "placements", (Replicate(),) * (mesh.ndim - 1))
        by_rows = (dim for dim, each in enumerate(self.inner_placements, 1) if each.is_shard(0))
        rows = dtensors.rows_within(math.prod(map(mesh.size, by_rows)))
        self.placements = (rows if whole.dim() else Replicate(), *self.inner_placements)
        local = compat.local_part(whole)
        self._layout = Layout(self.group, group.size(), list(local.shape), [])
        self._layout = self._layout._replace(shard_shape=list(self.own_rows(local).shape))
        self.layout = str(self._layout)

    @property
    def named_layout(self) -> str:
        return str(self._layout._replace(name=self.label))

    def own_rows(self, gathered: Tensor) -> Tensor:
        if not gathered.dim():
            return gathered
        rows = self._layout.rows
        return gathered[self.rank * rows : (self.rank + 1) * rows]

    def shard_of(self, gathered: Tensor) -> DTensor:
        """This rank's shard, as a copy so that `gathered` can be freed."""
        shard = self.own_rows(gathered.detach()).clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(
            shard, self.mesh, self.placements, shape=self.shape, stride=self.stride
        )

    def as_read(self, gathered: Tensor) -> Tensor:
        """The weight as the module had it before sharding: a DTensor under tensor parallelism."""
        if self.inner_mesh is None:
            return gathered
        return DTensor.from_local(
            gathered,
            self.inner_mesh,
            self.inner_placements,
            run_check=False,
            shape=self.shape,
            stride=self.stride,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        twin = copy.copy(self)
        twin.label = f"a copy of {self.label}"
        return twin
