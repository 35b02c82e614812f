"""Starts a collective from its spec. Compiled, eager and plain collectives all start here."""

import functools
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.agreement.plan import Plan
from comms.compat import autograd
from comms.dispatch.choice import choose, first_memory
from comms.dispatch.communicator import UNSTARTED, communicator_for
from comms.job import state
from comms.job.job import GroupTable
from comms.spec import EXCHANGES, Spec, parse_spec
from comms.transport import copying
from comms.transport.base import HeadersDiffer, Outcome, Transfer, Transport, then
from comms.transport.compressed import Compressed
from comms.transport.hierarchical import Hierarchical
from comms.transport.shared_memory import SharedMemory
from comms.watch.totals import Site

_groups = compat.groups
_VOTE_SECONDS = 3.0
_MOST_SITES = 256


class BoundSpec:
    """A spec together with its group's communicator in this job, and so ready to start."""

    def __init__(self, spec: Spec, plain: bool = False) -> None:
        self.spec = spec
        self.communicator = communicator_for(spec.group, spec.device, plain)
        self.group = self.communicator.group
        self.communicator.ledger.replayed |= bool(spec.recorded)
        group = compat.group_named(spec.group)
        if (size := group.size()) != spec.size:
            raise RuntimeError(
                f"this program was made for a group of {spec.size} ranks, "
                f"but group {spec.group!r} has {size}"
            )
        self._ignores_inputs = spec.root not in (-1, group.rank())  # They may hold anything.
        self.transports: dict[object, Transport] = {}  # by `_key`
        self.site: Site | None = None  # of an eager call. A graph's sites come from its plans.
        self._sites: dict[object, Site | None] = {}

    def start(
        self,
        inputs: list[Tensor],
        splits: Sequence[int],
        donated: int = 0,
        asynchronous: bool = False,
        into: Sequence[Tensor] = (),
    ) -> Outcome:
        """Takes contiguous `inputs`. Unless it is `asynchronous`, it may wait for peers.

        `splits` has what an exchange receives from each rank and sends to it, or the root of a
        plain broadcast. The results may be written straight `into` these tensors, and are then
        those.
        """
        communicator, asynchronous = self.communicator, asynchronous or self.spec.asynchronous > 0
        recorder, site, nbytes = communicator.recorder, None, 0
        if recorder.profile:
            site = self.site or self._site(inputs[0].dtype)
            nbytes = inputs[0].nbytes if len(inputs) == 1 else sum(x.nbytes for x in inputs)
            # A graph that only serves a model has no gradients, and little time to spare.
            if self.site or recorder.steps.has_optimizer or autograd.is_in_backward():
                recorder.check_gradients(site, inputs)
        if not asynchronous and type(self.transports.get(inputs[0].dtype)) is SharedMemory:
            began = monotonic()  # It ends within its start, and so needs no timer.
            outcome = self._start(inputs, splits, donated, False, into, site)
            recorder.write(site, nbytes, began)
            return outcome
        if site and not self._ignores_inputs:
            recorder.sample_codec_error(site, inputs)
        timer = recorder.begin(site, nbytes)
        outcome = self._start(inputs, splits, donated, asynchronous, into, site)
        if timer:
            timer.has_started()
            if isinstance(outcome, list):
                timer.end()
            else:
                communicator.timer, outcome = timer, timer.counting_bytes(outcome)
        return outcome

    def admit(self, asynchronous: bool) -> int:
        """Takes the collective's place in the group's order. Gives its tag once it may start.

        The tag is the ledger's hash, so it also differs if any earlier collective did. Where tags
        are compared, only a graph's blocking collectives wait for their vote. Elsewhere all do, but
        an `asynchronous` one only briefly.
        """
        communicator = self.communicator
        if communicator.job.verdict or communicator.job.group_verdicts:
            communicator.job.raise_verdict(communicator.ledger)
        if communicator.orphans:
            communicator.finish_orphans()
        if not self.spec.tag:
            communicator.position = None
            if communicator.recorder.profile:
                communicator.recorder.steps.communicates(self)
            return 0
        ledger = communicator.ledger
        communicator.position = position = ledger.cursor
        ledger.cursor = position + 1
        if position < ledger.gate and not (
            communicator.links.compares_tags and (asynchronous or ledger.is_plain)
        ):
            communicator.await_vote(position, _VOTE_SECONDS if asynchronous else math.inf)
        hashes, place = ledger.hashes, position - ledger.plan_start
        return hashes[place if 0 < place < len(hashes) else 0]

    def _start(
        self,
        inputs: list[Tensor],
        splits: Sequence[int],
        donated: int,
        asynchronous: bool,
        into: Sequence[Tensor],
        site: Site | None,
    ) -> Outcome:
        spec, tag = self.spec, self.admit(asynchronous)
        donated = donated or spec.donated
        if spec.kind != "all_reduce":
            _require_fit(spec, inputs, splits)
        if self.communicator.stock_waits:
            return self._watched(lambda: self._send(inputs, splits, donated, tag, into, site))
        may_wait = not asynchronous and not self.communicator.last_deferred
        if may_wait or not self._must_defer(inputs, asynchronous):
            return self._send(inputs, splits, donated, tag, into, site)
        own = [x if donated >> index & 1 else x.clone() for index, x in enumerate(inputs)]
        send = functools.partial(self._send, own, splits, (1 << len(own)) - 1, tag, into, site)
        return Transfer(UNSTARTED, send, inputs[0].device)

    def _watched(self, send: Callable[[], Outcome]) -> Outcome:
        """On a backend like NCCL, whose waits are not ours."""
        communicator = self.communicator
        waits, communicator.call = communicator.stock_waits, None
        if not (waits and communicator.recorder.steps.runs_on_this_thread()):
            return send()
        call = waits.call(communicator.ledger, communicator.position, self.spec.kind)
        if isinstance(outcome := waits.start(call, send), list):
            waits.has_waited(call)
        else:
            communicator.call = call
        return outcome

    def _must_defer(self, inputs: list[Tensor], asynchronous: bool) -> bool:
        """Whether a collective has to start on another thread, since it would block this one.

        Peers may need something else from this rank before they come to start theirs.
        """
        communicator = self.communicator
        # On a GPU, work that another thread queued later would miss the waits between streams.
        if not (asynchronous and communicator.links.compares_tags):
            if communicator.last_deferred:
                communicator.await_starter()
            return False
        transport = self.transports.get(self._key(inputs))
        # With no transport yet, it has links to set up. It may not overtake a deferred one either.
        if not transport or communicator.starter_is_busy():
            return True
        memory = first_memory(transport, self.spec.kind)
        return bool(memory and not memory.peers_arrive_soon())

    def _send(
        self,
        inputs: list[Tensor],
        splits: Sequence[int],
        donated: int,
        tag: int,
        into: Sequence[Tensor],
        site: Site | None,
    ) -> Outcome:
        transport, spec = self._transport_for(inputs), self.spec
        kind = spec.kind
        if site:
            site.transport, site.codec = transport.name, transport.codec
        if kind == "all_gather":
            if transport.codec and isinstance(transport, Compressed | Hierarchical):
                return transport.all_gather(inputs, tag, into, adds=bool(spec.of_differences))
            if spec.of_differences:  # `auto` has found that encoding does not pay.
                return then(transport.all_gather(inputs, tag), functools.partial(_add_to, into))
            if len(into) == 1:
                return transport.all_gather_into(into[0], inputs[0], tag)
            return transport.all_gather(inputs, tag)
        if kind == "reduce_scatter":
            return transport.reduce_scatter(inputs, spec.op, tag)
        if kind == "permute":
            return copying.permute(transport, inputs, spec.targets, tag)
        if spec.root >= 0:
            return copying.broadcast(transport, inputs, spec.root, tag)
        if kind == "broadcast":  # A plain one, which works in place.
            return transport.broadcast(inputs[0], splits[0], tag)
        if kind not in EXCHANGES:  # A barrier and a reduce are all-reduces too.
            return transport.all_reduce(inputs, spec.op or "max", tag, donated)
        received, sent = splits[: spec.size], splits[spec.size :]
        if into:
            return transport.all_to_all_into(into[0], inputs[0], received, sent, tag)
        try:
            return transport.all_to_all(inputs[0], received, sent, tag, donated)
        except HeadersDiffer as error:  # Through shared memory, a codec decodes at once.
            self.communicator.fail(error, self.communicator.new_wait())

    def _key(self, inputs: list[Tensor]) -> object:
        """All that the choice of a transport depends on."""
        if not self.spec.codec:
            return inputs[0].dtype
        return inputs[0].dtype, sum(value.nbytes for value in inputs) < self.spec.min_bytes

    def _transport_for(self, inputs: list[Tensor]) -> Any:
        spec, communicator = self.spec, self.communicator
        transport = self.transports.get(key := self._key(inputs))
        if not transport:
            transport = choose(spec, communicator.links, inputs)
            # On a GPU, a choice that is made while a CUDA graph is recorded need not last.
            if communicator.links.gloo or not spec.codec:
                self.transports[key] = transport
        if type(transport) is not SharedMemory:
            whole = sum(value.nbytes for value in inputs)
            communicator.carried += whole * spec.size if spec.kind == "all_gather" else whole
        return transport

    def _site(self, dtype: torch.dtype) -> Site | None:
        """The place in its graph of the collective that starts next."""
        ledger = self.communicator.ledger
        is_announced = self.spec.tag and ledger.cursor < ledger.head[0]
        key = (ledger.plan, ledger.cursor - ledger.plan_start) if is_announced else (None, dtype)
        if not (site := self._sites.get(key)):
            if len(self._sites) >= _MOST_SITES:
                self._sites.clear()
            site = self._sites[key] = self._new_site(dtype, *key)
        return site

    def _new_site(self, dtype: torch.dtype, plan: Plan | None, index: Any) -> Site | None:
        spec, entry = self.spec, plan.entries[index] if plan else None
        return self.communicator.recorder.site(
            kind=spec.kind,
            op=spec.op,
            dtype=dtype,
            source=entry.source if entry else "",
            library="",
            names=entry.names if entry else (),
            route=spec.route,
            pipeline=plan.pipeline.text if plan and plan.pipeline else None,
        )


def _add_to(targets: Sequence[Tensor], changes: list[Tensor]) -> list[Tensor]:
    compat.add_each(targets, changes)
    return list(targets)


def _require_fit(spec: Spec, inputs: list[Tensor], splits: Sequence[int]) -> None:
    if spec.kind == "reduce_scatter":
        for value in inputs:
            if not value.dim() or len(value) % spec.size:
                raise ValueError(
                    f"reduce_scatter needs a length that {spec.size} ranks divide, but got the "
                    f"shape {list(value.shape)}. Pad the tensor to a multiple of {spec.size}"
                )
    elif spec.kind == "all_to_all":
        received, sent = splits[: spec.size], splits[spec.size :]
        if len(sent) != spec.size or sum(sent) != len(inputs[0]) or min(splits) < 0:
            raise ValueError(
                f"all_to_all cannot cut {len(inputs[0])} rows into {list(sent)} "
                f"and receive {list(received)}"
            )


class _BoundSpecs(GroupTable[str, BoundSpec]):
    """By their text."""


def bind(spec: str) -> BoundSpec:
    job = state.latest
    bound = job and job.attachment(_BoundSpecs).items.get(spec)
    if not bound or bound.group() not in _groups():
        bound = BoundSpec(parse_spec(spec))
        state.current().attachment(_BoundSpecs).items[spec] = bound
    return bound
