"""Sets up what connects the ranks of one group. No rank outside the group takes part."""

import contextlib
import functools
import os
from collections.abc import Callable, Container
from typing import Any, Generic, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.mismatch import title_of
from comms.agreement.plan import digest
from comms.agreement.wait import Wait
from comms.compat.c10d import Unintercepted
from comms.dispatch import handshake
from comms.job.job import Job
from comms.process import host_identity, is_dead, process_identity
from comms.text import log, warn_once
from comms.transport import shared_memory
from comms.transport.backend import Backend
from comms.transport.base import Outcome, Wire
from comms.transport.custom_all_reduce import Buffers
from comms.transport.gloo import Gloo
from comms.transport.hierarchical import Hierarchical, Hierarchy, passes_trial
from comms.transport.lanes import Lanes
from comms.transport.memory_file import Layout
from comms.transport.shared_memory import SharedMemory, Watcher
from comms.transport.speeds import Speeds, time_codec, time_link, usual_bucket

T = TypeVar("T")
# For our own Gloo groups. Each wait on them has the deadline that the script's group has just then.
_NO_TIMEOUT = 366 * 86400.0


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
    def group(self) -> Callable[[], Any]: ...

    @property
    def timeout(self) -> float: ...

    def new_wait(self) -> Wait: ...

    def complete(self, outcome: Outcome) -> list[Tensor]: ...

    def await_call(self, call: Callable[[], T]) -> T: ...


class Links:
    """Each link is made when it is first read, which all of its ranks do at the same collective.

    Ranks are numbered within the group here.
    """

    def __init__(self, owner: Owner, group: dist.ProcessGroup, device: str, label: str) -> None:
        """No other links of the job have the same ranks, group name and `label`."""
        self._owner, self._name, self._device = owner, group.group_name, device
        self._label = label
        self._rank, self._everyone = group.rank(), list(range(group.size()))
        self._global = dist.get_process_group_ranks(group)
        self.fake = dist.get_backend(group) == "fake"
        # Waiting for Gloo blocks the host. Waiting for NCCL only orders two streams.
        self.gloo = owner.checked and bool(device) and compat.is_gloo(group, device)
        self.nccl = bool(device) and compat.is_nccl(group, device)
        # Whether every link sends a collective's tag with its data.
        self.compares_tags = self.gloo and device == "cpu"
        self._neighbours: dict[int, list[str]] = {}  # processes that share memory, by job's rank
        self._timeout = 0.0  # of our NCCL backends
        self._own: list[tuple[list[int], Backend]] = []  # with the ranks of each
        self._stores: list[dist.Store] = []  # Gloo does not keep the Python half of one alive.
        self._speeds: dict[bool, Speeds | None] = {}
        self._pays: dict[tuple[bool, torch.dtype], bool] = {}

    @_link
    def backend(self) -> Backend:
        if not self.gloo:
            group = self._owner.group()
            self._warn_if_unknown(group)
            return Backend(Unintercepted(group), False, self.nccl, self._is_far(self._everyone))
        # A Gloo group of our own: a rank that has fallen back to eager then cannot pair its
        # collectives with rewritten ones, which would give garbage or abort the process.
        return self._new_backend("all", self._everyone, lambda: self.later_backend)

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
        return Lanes(self._handshake("hosts", self._everyone, lambda _: host).answers, self._rank)

    @property
    def _may_share_memory(self) -> bool:
        """Whether shared memory may replace the backend. It replaces only Gloo on CPUs."""
        return self.compares_tags and len(self._everyone) > 1

    @_link
    def shared_memory(self) -> SharedMemory | None:
        if not self._may_share_memory or len(self.lanes.hosts) > 1:
            return None
        return self._new_memory("memory", self._everyone, Layout(len(self._everyone)))

    @property
    def hierarchy(self) -> Hierarchy | None:
        if "_hierarchy" not in vars(self) and self._is_too_late("the route between hosts"):
            return None
        if self.nccl and (timeout := self._owner.timeout) != self._timeout:
            self._timeout = timeout
            for _, each in self._own:
                compat.set_backend_timeout(each.backend, timeout)
        return self._hierarchy

    @_link
    def _hierarchy(self) -> Hierarchy | None:
        possible = self._may_share_memory or (self.nccl and self._owner.checked)
        try:
            return self._new_hierarchy(self.lanes) if possible else None
        except dist.DistStoreError:  # On NCCL, nothing can stand in for the store.
            return None

    def _new_hierarchy(self, lanes: Lanes) -> Hierarchy | None:
        if not lanes.save_bytes or not (near := self._near(lanes)):
            return None
        lane = lanes.mine or []
        later = functools.cache(lambda: self._new_backend("lane, later", lane))
        far = self._new_backend("lane", lane, later) if lane else None
        made = Hierarchy(lanes, *near, far, later if self.gloo or not far else lambda: far)
        if self.nccl and not self._on_all(
            "trial", passes_trial(made, self._owner.complete, self._device)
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
        first = self._new_memory("host", lanes.near, layout)
        later = self._new_memory("host, later", lanes.near, layout)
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
        """The measured speeds, equal on all ranks. None without a link or a store."""
        if same_host not in self._speeds:
            linked = self._owner.checked and len(self._everyone) > 1
            if linked and not (same_host and self.shared_memory):
                with contextlib.suppress(dist.DistStoreError):
                    self._speeds[same_host] = self._measure(same_host)
        return self._speeds.setdefault(same_host, None)

    def _measure(self, same_host: bool) -> Speeds:
        hierarchy, device = self.hierarchy if same_host else None, torch.device(self._device)
        wire = hierarchy.far if hierarchy else self.backend
        everyone = Hierarchical(hierarchy, None) if hierarchy else self.backend
        lanes = hierarchy.lanes.count if hierarchy else 1
        nbytes = usual_bucket(device) // lanes
        link = time_link(wire and wire.uncounted(), everyone, self._owner.complete, device, nbytes)
        mine = wire and (link, time_codec(device, nbytes))
        answers = self._handshake(f"speeds {same_host}", self._everyone, lambda _: mine).answers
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

    def dead_neighbours(self) -> list[int]:
        """The job's ranks that shared memory with this one, and have died or exited."""
        return [rank for rank, process in self._neighbours.copy().items() if is_dead(process)]

    def close(self, in_flight: bool) -> None:
        for name in ("backend", "later_backend", "shared_memory", "_hierarchy"):
            self.__dict__.pop(name, None)
        own, self._own, self._stores = self._own, [], []
        for _, each in own:
            self._owner.job.teardown.add(each.backend, in_flight)

    def _handshake(
        self,
        topic: str,
        ranks: list[int],
        answer: handshake.Answer = lambda offer: None,
        offer: handshake.Offer = lambda: None,
    ) -> handshake.Handshake:
        owner, members = self._owner, [self._global[rank] for rank in ranks]
        topic = f"{self._label}/{topic}"
        try:
            return handshake.at_the_store(
                owner.job, topic, owner.new_wait(), members, offer, answer
            )
        except dist.DistStoreError:
            if not self.gloo:
                raise
        theirs = compat.backend_of(self._owner.group(), self._device)
        return owner.await_call(lambda: handshake.by_messages(theirs, topic, ranks, offer, answer))

    def _on_all(self, topic: str, here: bool) -> bool:
        return all(self._handshake(topic, self._everyone, lambda _: here).answers)

    def _new_backend(
        self, topic: str, ranks: list[int], later: Callable[[], Any] = lambda: None
    ) -> Backend:
        _, name, store = self._handshake(topic, ranks)
        group, is_far = self._owner.group(), self._is_far(ranks)
        # A count would differ between the ranks, since not all of them are in a lane.
        title = f"{self._name}:{self._label}:{topic}:{self._global[ranks[0]]}"
        make = functools.partial(compat.backend_beside, group, self._device, ranks, title)
        if self.gloo:
            self._stores.append(store)
            made = self._owner.await_call(lambda: make(store, _NO_TIMEOUT))
        else:  # NCCL's own threads use its store, so that is not one written in Python.
            store = dist.PrefixStore(f"disthooks/{name}", compat.default_store())
            made = make(store, self._owner.timeout)
            self._owner.job.teardown.open_backends.append(made)
        if self.compares_tags:
            backend: Backend = Gloo(made, is_far, later)
        else:
            backend = Backend(made, self.gloo, self.nccl, is_far)
        self._own.append((ranks, backend))
        return backend

    def _is_far(self, ranks: list[int]) -> Callable[[int], bool]:
        job, members = self._owner.job, [self._global[rank] for rank in ranks]
        return lambda peer: not self.fake and members[peer] not in job.ranks_here

    def _new_memory(self, topic: str, ranks: list[int], layout: Layout) -> SharedMemory | None:
        def on_all(offer: Callable[[], Any], accept: Callable[[Any], bool]) -> bool:
            def answer(details: Any) -> object:
                return accept(details) and process_identity()

            processes = self._handshake(topic, ranks, answer, offer).answers
            if all(processes):
                members = (self._global[rank] for rank in ranks)
                self._neighbours.update(zip(members, processes, strict=True))
            return all(processes)

        return shared_memory.connect(on_all, ranks.index(self._rank), layout, self._owner)

    def _say(self, what: str) -> None:
        if self._rank == 0:
            log.info("group %s %s", title_of(self._name, self._owner.job.reporter.titles()), what)
