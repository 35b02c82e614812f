"""Sets up what connects the ranks of one group. No rank outside the group takes part."""

import functools
import os
import weakref
from collections.abc import Callable, Container
from typing import Any, Generic, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.mismatch import title_of
from comms.agreement.plan import digest
from comms.agreement.reporter import Wait
from comms.dispatch.connecting import Errand, PollingStore
from comms.job.state import Job
from comms.process import host_identity
from comms.text import log, warn_once
from comms.transport import shared_memory
from comms.transport.backend import Backend
from comms.transport.base import Outcome, Transfer, Wire
from comms.transport.custom_all_reduce import Buffers
from comms.transport.hierarchical import Hierarchical, Hierarchy, passes_trial
from comms.transport.lanes import Lanes
from comms.transport.memory_file import Layout
from comms.transport.shared_memory import SharedMemory, Watcher
from comms.transport.speeds import Speeds, time_codec, time_link, usual_bucket

T = TypeVar("T")


class _link(Generic[T]):
    """A cached property. Python 3.11's has one lock for all objects, on which threads that set up
    different groups could deadlock."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, links: Any, kind: object = None) -> T:
        made = vars(links)[self._make.__name__] = self._make(links)
        return made


class Owner(Watcher, Protocol):
    """The group's communicator, which does the waiting."""

    job: Job
    checked: bool

    @property
    def worker(self) -> Watcher: ...

    @property
    def timeout(self) -> float: ...

    def new_wait(self) -> Wait: ...

    def finish(self, outcome: Outcome) -> list[Tensor]: ...


class Links:
    """Each link is made when it is first read, which all of its ranks do at the same collective.

    Ranks are numbered within the group here.
    """

    def __init__(self, owner: Owner, group: dist.ProcessGroup, device: str) -> None:
        self._owner, self._name, self._device = owner, group.group_name, device
        self._rank, self._everyone = group.rank(), list(range(group.size()))
        self._global = dist.get_process_group_ranks(group)
        self.fake = dist.get_backend(group) == "fake"
        # Waiting for Gloo blocks the host. Waiting for NCCL only orders two streams.
        self.gloo = owner.checked and bool(device) and compat.is_gloo(group, device)
        self.nccl = bool(device) and compat.is_nccl(group, device)
        self._own: list[tuple[list[int], Backend]] = []  # with the ranks of each
        self._stores: list[PollingStore] = []  # Gloo does not keep the Python half of one alive.
        self._speeds: dict[bool, Speeds | None] = {}
        self._pays: dict[tuple[bool, torch.dtype], bool] = {}

    @_link
    def backend(self) -> Backend:
        if not self.gloo:
            group = compat.group_named(self._name)
            self._warn_if_unknown(group)
            return Backend(weakref.proxy(group), False, self.nccl, self._is_far(self._everyone))
        # A Gloo group of our own: a rank that has fallen back to eager then cannot pair its
        # collectives with rewritten ones, which would give garbage or abort the process.
        return self._new_backend("all", self._everyone)

    def _warn_if_unknown(self, group: dist.ProcessGroup) -> None:
        if self.fake or self.nccl or compat.is_gloo(group, self._device) or group.size() == 1:
            return
        kind = type(compat.backend_of(group, self._device) or group).__name__
        warn_once(
            f"the backend {dist.get_backend(group)!r} is a {kind}, which is not known as Gloo or "
            "NCCL. Collectives go straight to it, without shared memory or the route between hosts"
        )

    @_link
    def later_backend(self) -> Backend:
        return self._new_backend("all, later", self._everyone) if self.gloo else self.backend

    @_link
    def lanes(self) -> Lanes:
        host = digest(host_identity() or self._rank)
        return Lanes(self._handshake("hosts", self._everyone, answer=lambda _: host)[1], self._rank)

    @property
    def _may_share_memory(self) -> bool:
        """Shared memory stands in for Gloo alone. Any other backend was chosen for what it does."""
        return self._device == "cpu" and self.gloo and len(self._everyone) > 1

    @_link
    def shared_memory(self) -> SharedMemory | None:
        if not self._may_share_memory or len(self.lanes.hosts) > 1:
            return None
        return self._new_memory("memory", self._everyone, Layout(len(self._everyone)), self._owner)

    @property
    def hierarchy(self) -> Hierarchy | None:
        if "_hierarchy" not in vars(self) and self._is_too_late("the route between hosts"):
            return None
        return self._hierarchy

    @_link
    def _hierarchy(self) -> Hierarchy | None:
        possible = self._may_share_memory or (self.nccl and self._owner.checked)
        if not possible or not (lanes := self.lanes).save_bytes or not (near := self._near(lanes)):
            return None
        lane = lanes.mine or []
        far = self._new_backend("lane", lane) if lane else None
        later = functools.cache(lambda: self._new_backend("lane, later", lane))
        made = Hierarchy(lanes, *near, far, later if self.gloo or not far else lambda: far)
        if self.nccl and not self._on_all(
            "trial", passes_trial(made, self._owner.finish, self._device)
        ):
            warn_once("the route between hosts gave wrong values in a trial, so it is not used")
            return None
        self._say(f"has {lanes.size} ranks on {len(lanes.hosts)} hosts, and reduces on each first")
        # NCCL reads it once and for all communicators, the user's too, so it is not ours to set.
        if self.nccl and self._rank == 0 and "NCCL_LAUNCH_ORDER_IMPLICIT" not in os.environ:
            warn_once(
                "the route between hosts runs several NCCL communicators at once. NCCL promises "
                "that they cannot deadlock only with NCCL_LAUNCH_ORDER_IMPLICIT=1. Set that on all "
                "ranks, or set it to 0 to silence this"
            )
        return made

    def _near(self, lanes: Lanes) -> tuple[Wire, Wire] | None:
        if not self.gloo:
            # On one communicator, a bucket's first step would wait for the last of the one before.
            return self._new_backend("host", lanes.near), self._new_backend("later", lanes.near)
        # Larger slots mean fewer rounds. Each can cost a time slice, as threads share a core here.
        layout = Layout(len(lanes.near), longest_slot=512 << 10)
        first = self._new_memory("host", lanes.near, layout, self._owner)
        later = self._new_memory("host, later", lanes.near, layout, self._owner.worker)
        everywhere = self._on_all("hosts work", bool(first and later))
        return (first, later) if first and later and everywhere else None

    def _is_too_late(self, what: str) -> bool:
        if recording := compat.is_recording(self._device):
            warn_once(f"a CUDA graph is recorded without {what}. Run the step once beforehand")
        return recording

    @property
    def peer_buffers(self) -> Buffers | None:
        return self._owner.job.peer_buffers if self.nccl and self._device != "cpu" else None

    def encoding_pays(self, same_host: bool, dtype: torch.dtype) -> bool:
        if (same_host, dtype) not in self._pays:
            if self._is_too_late("codec=auto"):
                return False
            speeds = self.speeds(same_host)
            pays = self._pays[same_host, dtype] = bool(speeds and speeds.favour_encoding(dtype))
            why = speeds or "it has no link between hosts"
            self._say(f"sends {dtype} {'as int8' if pays else 'exactly'} under codec=auto: {why}")
        return self._pays[same_host, dtype]

    def speeds(self, same_host: bool) -> Speeds | None:
        """The same on all ranks. None through shared memory, and where ranks cannot agree."""
        if same_host not in self._speeds:
            linked = self._owner.checked and len(self._everyone) > 1
            if linked and not (same_host and self.shared_memory):
                self._speeds[same_host] = self._measure(same_host)
        return self._speeds.setdefault(same_host, None)

    def _measure(self, same_host: bool) -> Speeds:
        hierarchy, device = self.hierarchy if same_host else None, torch.device(self._device)
        wire = hierarchy.far if hierarchy else self.backend
        everyone = Hierarchical(hierarchy, None) if hierarchy else self.backend
        lanes = hierarchy.lanes.count if hierarchy else 1
        nbytes = usual_bucket(device) // lanes
        link = time_link(wire and wire.uncounted(), everyone, self._owner.finish, device, nbytes)
        mine = wire and (link, time_codec(device, nbytes))
        _, answers = self._handshake(f"speeds {same_host}", self._everyone, answer=lambda _: mine)
        return Speeds.agreed([each for each in answers if each], lanes)

    def sent_beyond(self, near: Container[int]) -> int | None:
        """Bytes to ranks other than these of the job. None if the group has no other."""
        if self.fake or all(rank in near for rank in self._global):
            return None
        borrowed = None if self.gloo else self.__dict__.get("backend")
        return sum(
            nbytes
            for ranks, backend in (*self._own, *([(self._everyone, borrowed)] if borrowed else ()))
            for rank, nbytes in zip(ranks, backend.sent, strict=True)
            if self._global[rank] not in near
        )

    def close(self, in_flight: bool) -> None:
        for name in ("backend", "later_backend", "shared_memory", "_hierarchy"):
            self.__dict__.pop(name, None)
        own, self._own = self._own, []
        for _, each in own:
            self._owner.job.teardown.add(each.backend, in_flight)

    def _handshake(self, topic: str, ranks: list[int], *steps: Any, **named: Any) -> Any:
        members, wait = [self._global[rank] for rank in ranks], self._owner.new_wait()
        return self._owner.job.handshake(f"{self._device}/{topic}", wait, members, *steps, **named)

    def _on_all(self, topic: str, here: bool) -> bool:
        return all(self._handshake(topic, self._everyone, answer=lambda _: here)[1])

    def _new_backend(self, topic: str, ranks: list[int]) -> Backend:
        name, _ = self._handshake(topic, ranks)
        job, group, timeout = self._owner.job, compat.group_named(self._name), self._owner.timeout
        # A count would differ between the ranks, since not all of them are in a lane.
        title = f"{self._name}:{self._device}:{topic}:{self._global[ranks[0]]}"
        make = functools.partial(compat.backend_beside, group, self._device, ranks, title)
        store = dist.PrefixStore(f"disthooks/{name}", compat.default_store())
        if self.gloo:
            timeout += 60  # Our own deadline comes first, since it can name a rank.
            self._stores.append(polling := PollingStore(store, timeout, lambda: not job.verdict))
            connecting = Errand(lambda: make(polling, timeout))
            self._owner.finish(Transfer(connecting, list))
        made = connecting.result if self.gloo else make(store, timeout)
        self._own.append(
            (ranks, backend := Backend(made, self.gloo, self.nccl, self._is_far(ranks)))
        )
        return backend

    def _is_far(self, ranks: list[int]) -> Callable[[int], bool]:
        job, members = self._owner.job, [self._global[rank] for rank in ranks]
        return lambda peer: not self.fake and members[peer] not in job.ranks_here

    def _new_memory(
        self, topic: str, ranks: list[int], layout: Layout, watcher: Watcher
    ) -> SharedMemory | None:
        def handshake(offer: Callable[[], Any], accept: Callable[[Any], bool]) -> list[bool]:
            return list(self._handshake(topic, ranks, offer, accept)[1])

        return shared_memory.connect(handshake, ranks.index(self._rank), layout, watcher)

    def _say(self, what: str) -> None:
        if self._rank == 0:
            log.info(
                "group %s %s", title_of(self._name, self._owner.job.reporter.group_names), what
            )
