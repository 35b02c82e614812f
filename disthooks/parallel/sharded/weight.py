"""One sharded parameter: how it is cut, and how its pieces make a whole again."""

import copy
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from comms import compat
from comms.training.shards.layout import Layout
from disthooks.compat import dtensors
from disthooks.parallel.naming import Catalog


class Weight:
    """The layout of a sharded parameter. It does not refer to the shard, and so outlasts loading.

    Dynamo guards on what it reads. It reads no name here, so identical blocks can share a graph.
    """

    def __init__(
        self, whole: Tensor, group: dist.ProcessGroup, mesh: DeviceMesh, keeps: bool
    ) -> None:
        """The first dimension of `mesh` is `group`. Any others are those of tensor parallelism."""
        self.name = self.label = ""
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
        self.is_kept = keeps and whole.dim() > 0  # A scalar is whole anyway.
        self.cut = Layout(self.group, group.size(), list(local.shape), [], is_kept=self.is_kept)
        self.cut = self.cut._replace(shard_shape=list(self.own_rows(local).shape))
        self.layout = self.named_layout = str(self.cut)
        self.model: Callable[[], Any] = lambda: None  # a weak reference to the outermost one

    def set_label(self, label: str) -> None:
        """`label` is the name, with what tells its model from others."""
        self.label, self.cut = label, self.cut._replace(name=label)
        self.named_layout = str(self.cut)

    @property
    def syncs(self) -> bool:
        return bool(getattr(self.model(), "require_backward_grad_sync", True))

    def own_rows(self, gathered: Tensor) -> Tensor:
        if not gathered.dim():
            return gathered
        rows = self.cut.rows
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
        twin.set_label(f"a copy of {self.label}")
        model = memo.get(id(self.model()))
        twin.model = (lambda: None) if model is None else weakref.ref(model)
        return twin
