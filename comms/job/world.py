"""`init_comms` and the `World` that it returns."""

import atexit
import math
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from types import TracebackType

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from comms import compat
from comms.agreement.store import can_be_monitored
from comms.errors import PeerError
from comms.job import devices, exit_code, rendezvous, state
from comms.job.job import is_failure
from comms.job.launcher import local_rank_in, read_placement
from comms.text import log
from comms.transport import custom_all_reduce


class World:
    """This rank's view of the job. `init_comms` makes it."""

    def __init__(
        self, device: torch.device, local_rank: int, shape: dict[str, int], owner: bool
    ) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_rank = local_rank
        self.device = device
        self._shape = shape
        self._owner = owner
        self._default = dist.group.WORLD
        before = set(compat.groups())
        self.mesh: DeviceMesh = init_device_mesh(
            device.type, tuple(shape.values()), mesh_dim_names=tuple(shape)
        )
        self._made = [group for group in compat.groups() if group not in before]

    def group(self, name: str) -> dist.ProcessGroup:
        """This rank's process group along one dimension of the mesh."""
        if self._default is None:
            raise RuntimeError("this world is closed; call init_comms() for a new one")
        if name not in self._shape:
            raise ValueError(f"the mesh has no group {name!r}; it has {list(self._shape)}")
        return self.mesh.get_group(name)

    @property
    def bytes_between_hosts(self) -> int:
        """What this rank has sent to ranks on other hosts so far, in collectives that we carry."""
        return state.current().traffic().sent if self._is_open() else 0

    def close(self) -> None:
        """Destroy the groups that `init_comms` made. Raises a mismatch that no step has raised."""
        self._close(None)

    def _close(self, cause: BaseException | None) -> None:
        if not self._is_open():
            return
        self._default = None
        job, groups = state.latest, compat.groups()
        failed = bool(job and job.verdict)
        ending = list(groups) if self._owner else [each for each in self._made if each in groups]
        unreported = state.close(cause, ending)
        ours = [] if job and job.teardown.is_stuck else [None] if self._owner else ending
        self._made = []
        end = dist.destroy_process_group
        if ours and self.device.type != "cpu":
            # Destroying a group of GPUs waits for its other ranks, and they may never come.
            if is_failure(error := cause or sys.exception()):
                log.error("disthooks: rank %d aborts its groups after %r", self.rank, error)
                failed = True
            end = compat.abort_group if failed else end
            compat.release_cuda_graphs()
        for group in ours:
            end(group)
        if unreported and not cause:
            raise unreported
        if unreported:
            exit_code.fail()

    def _is_open(self) -> bool:
        return self._default is not None and self._default is dist.group.WORLD

    def __enter__(self) -> "World":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, {self.device}, mesh={self._shape})"


def _open_world() -> World | None:
    world = state.latest and state.latest.world
    return world if world and world._is_open() else None


def init_comms(
    mesh: Mapping[str, int] | None = None,
    *,
    backend: str | None = None,
    timeout: float | timedelta = 600,
) -> World:
    """Join the job that torchrun or srun started, or be a world of one.

    `mesh` names the groups, like `{"dp": -1, "tp": 2}`, where -1 takes the remaining ranks;
    the default is `{"dp": -1}`. `timeout` bounds every wait for another rank. An existing
    process group is adopted, and a second call returns the same world.
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"timeout must be positive seconds or a timedelta, not {timeout!r}")
    adopting = dist.is_initialized()
    if adopting and backend and backend not in str(dist.get_backend_config()):
        raise ValueError(f"the process group already uses {dist.get_backend()}, not {backend}")
    if world := _open_world():
        if mesh is not None and list(_fit(mesh, world.size).items()) != [*world._shape.items()]:
            raise ValueError(
                f"init_comms already made the mesh {world._shape}, not {dict(mesh)}; "
                "close() that world first"
            )
        return world

    may_share_gpus = backend is None
    if adopting:
        rank, size, local_rank = dist.get_rank(), dist.get_world_size(), local_rank_in(os.environ)
        backend, store = str(dist.get_backend()), compat.default_store()
    else:
        place = read_placement(os.environ)
        rank, size, local_rank = place.rank, place.size, place.local_rank
        backend = devices.available_backend(backend)
    shape = _fit({"dp": -1} if mesh is None else mesh, size)
    if local_rank is None:
        local_rank = devices.guess_local_rank(backend, rank)
    device = devices.select(backend, local_rank, adopting)
    if not adopting:
        store = rendezvous.connect(place, seconds)
    custom = os.environ.get(custom_all_reduce.SWITCH) == "1"
    request = f"{shape} with {custom_all_reduce.SWITCH}=1" if custom else str(shape)
    if meets := backend != "fake" and (not adopting or can_be_monitored(store)):
        try:
            gpu = "" if adopting else devices.identity(backend, device)
            store, shared = rendezvous.meet(store, rank, size, request, gpu, seconds)
        except dist.DistNetworkError as error:
            message = "rank 0 hosts the store, and left before all ranks had joined"
            raise PeerError(message, [0]) from error
        if shared:
            backend = devices.backend_for_shared_gpus(shared, may_share_gpus, rank)
    if not adopting:
        limit = timedelta(seconds=seconds)
        binds = device.type == "cuda" and "nccl" in backend and compat.nccl_may_guess_its_gpu()
        bound = device if binds else None
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=limit, device_id=bound
        )
    world = World(device, local_rank, shape, owner=not adopting)
    assert dist.group.WORLD
    if meets and compat.is_gloo(dist.group.WORLD, "cpu"):
        rendezvous.await_connections(store, size)
    job = state.current()
    job.world = world
    if not adopting or timeout != 600:  # By default, an adopted group keeps its own.
        job.timeout = seconds
    job.replaced_timeout = compat.timeout_of(dist.group.WORLD)
    inherited = job.timeout or job.replaced_timeout or seconds
    for group in world._made if backend != "fake" else ():
        compat.set_timeout(group, inherited)
    job.reporter.group_names = {name: world.group(name).group_name for name in shape}
    if custom:
        job.peer_buffers = custom_all_reduce.set_up(device)
    return world


def _fit(mesh: Mapping[str, int], size: int) -> dict[str, int]:
    """The mesh with its -1 filled in."""
    if not isinstance(mesh, Mapping) or not mesh:
        raise ValueError(f"mesh must map names to sizes, like {{'dp': -1, 'tp': 2}}, not {mesh!r}")
    for name, extent in mesh.items():
        if not isinstance(name, str) or type(extent) is not int or (extent < 1 and extent != -1):
            raise ValueError(f"mesh entry {name!r}: {extent!r} must be a name and a size, or -1")
    free = [name for name, extent in mesh.items() if extent == -1]
    if len(free) > 1:
        raise ValueError(f"only one size of the mesh may be -1, but {free} are")
    fixed = math.prod(extent for extent in mesh.values() if extent != -1)
    if size % fixed or (not free and fixed != size):
        needs = f"a multiple of {fixed}" if free else fixed
        raise ValueError(f"the mesh {dict(mesh)} needs {needs} ranks, but the world has {size}")
    return {name: size // fixed if extent == -1 else extent for name, extent in mesh.items()}


@atexit.register
def _close_at_exit() -> None:
    if (world := _open_world()) and not state.current().is_inherited():
        world._close(state.uncaught_exception() or SystemExit())  # It logs; it must not raise.
