"""Measures each collective of one communicator, for the profile."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from comms.agreement.ledger import Ledger
from comms.agreement.plan import Plan
from comms.codecs import clock
from comms.spec import Spec
from comms.text import optional
from comms.transport.backend import tally
from comms.transport.base import Outcome, Transfer, Transport
from comms.transport.shared_memory import SharedMemory
from comms.watch import codec_error
from comms.watch.device import DeviceClock
from comms.watch.profile import Profile
from comms.watch.totals import Call, Site

_MOST_PLACES = 16384


class Meter:
    """A collective blocks the step twice: while it starts, and while it is waited for."""

    def __init__(self, profile: Profile, ledger: Ledger, device: DeviceClock | None) -> None:
        self.started: Running | None = None  # until the communicator takes charge of it
        self.transport: Transport | None = None  # of the collective being started
        # Where another thread is to start it: gives its transport, once it has finished.
        self.deferred_transport: Callable[[], Transport | None] | None = None
        self.waited = 0.0  # on the device, since the last collective that was read from it
        self._profile, self._pace = profile, profile.pace
        self._ledger, self._device = ledger, device
        self._sites: dict[object, Site] = {}
        self.numbers = itertools.count()
        # Calls through shared memory, which are too quick for `start`. See `BoundSpec.start`.
        self.log: list[Any] = []
        profile.logs.append(self._drain)

    def start(
        self, spec: Spec, line: str, inputs: Sequence[Tensor], begin: Callable[[], Any]
    ) -> Any:
        """Gives what `begin` does. Anything but a `Transfer` counts as finished."""
        site, device = (
            self._site(spec, inputs[0].dtype, line, *self._ledger.upcoming()),
            self._device,
        )
        site.calls += 1
        if site.codec and codec_error.is_due(site.calls - 1):
            with optional("measuring the codec's error"):
                self._sample_error(site, inputs)
        first, self.transport, self.deferred_transport = device and device.mark(), None, None
        coding, sent, began = clock.seconds, tally.sent, monotonic()
        outcome = begin()
        now, nbytes = monotonic(), sum(each.nbytes for each in inputs)
        if transport := self.transport:
            site.transport, site.codec = transport.name, transport.codec
        call = Call(site, next(self.numbers), self._pace.step, nbytes, began, now, now, now)
        call.codec, call.sent = clock.seconds - coding, tally.sent - sent
        if type(outcome) is Transfer:
            self.started = Running(self, call, device, [first, device.mark()] if device else [])
            return _counting_bytes(outcome, call)
        if device:
            self.read_from_device(call, [first, *[device.mark()] * 3])
        else:
            self._profile.record(call)
        return outcome

    def _drain(self) -> Iterator[Call]:
        fields = self.log[:]
        del self.log[: len(fields)]
        rows = zip(*[iter(fields)] * 10, strict=True)
        for spec, dtype, line, plan, index, number, step, nbytes, began, ended in rows:
            site = self._site(spec, dtype, line, plan, index)
            site.transport = SharedMemory.name
            yield Call(site, number, step, nbytes, began, ended, ended, ended)

    def finished(self, call: Call) -> None:
        self._profile.record(call)

    def read_from_device(self, call: Call, marks: list[Any]) -> None:
        def read(seconds: list[float]) -> None:
            call.started, call.awaited, call.ended = (call.began + each for each in seconds[1:])
            # The stream runs nothing of ours but the waits and the codec's kernels.
            call.codec = max(call.blocked - self.waited, 0.0) if call.site.codec else 0.0
            self.waited = 0.0
            self._profile.record(call)

        assert self._device
        self._device.when_passed(marks, read)

    def _site(
        self, spec: Spec, dtype: torch.dtype, line: str, plan: Plan | None, index: int
    ) -> Site:
        plan = plan if spec.tag else None
        key = (plan, index, line) if plan else (spec, dtype)
        site = self._sites.get(key)
        if site is None:
            if len(self._sites) >= _MOST_PLACES:
                self._sites.clear()
            site = self._sites[key] = self._new_site(spec, dtype, plan, index, line)
        return site

    def _new_site(
        self, spec: Spec, dtype: torch.dtype, plan: Plan | None, index: int, line: str
    ) -> Site:
        entry = plan.entries[index] if plan else None
        return self._profile.site(
            f"{self._ledger.name}/{spec.device}",
            spec.group,
            kind=spec.kind,
            op=spec.op,
            dtype=dtype,
            source=line or (entry.source if entry else ""),
            names=entry.names if entry else (),
            route=spec.route,
            pipeline=plan.pipeline.text if plan and plan.pipeline else None,
        )

    def _sample_error(self, site: Site, inputs: Sequence[Tensor]) -> None:
        names, kind = site.about["names"], site.about["kind"]
        if len(names) != len(inputs):
            names = [f"{kind} {site.about['source']}".strip()] * len(inputs)
        elif kind == "all_gather":
            names = [f"{name} (gathered)" for name in names]
        assert site.codec
        self._profile.errors.sample(inputs, names, site.codec)


class Running:
    """A measured collective that is in flight."""

    def __init__(
        self, meter: Meter, call: Call, device: DeviceClock | None, marks: list[Any]
    ) -> None:
        self._meter, self._call, self._device, self._marks = meter, call, device, marks
        self._transport = meter.deferred_transport

    def finish(self, wait: Callable[[], list[Tensor]]) -> list[Tensor]:
        call, device = self._call, self._device
        if device:
            before, results = device.mark(), wait()
            self._meter.read_from_device(call, [*self._marks, before, device.mark()])
            return results
        coding, call.awaited = clock.seconds, monotonic()
        results = wait()
        call.ended = monotonic()
        if transport := self._transport and self._transport():
            call.site.transport, call.site.codec = transport.name, transport.codec
        call.codec += clock.seconds - coding
        self._meter.finished(call)
        return results


def _counting_bytes(outcome: Outcome, call: Call) -> Outcome:
    """Later steps send too, perhaps from another thread."""
    if isinstance(outcome, list) or not outcome.continues_on:
        return outcome
    finish = outcome.finish

    def counted() -> Outcome:
        sent, following = tally.sent, finish()
        call.sent += tally.sent - sent
        return _counting_bytes(following, call)

    return Transfer(outcome.work, counted, outcome.continues_on)


# Frames that say nothing of the script. The last two wrap deprecated functions.
_PLUMBING = ("comms.", "disthooks.", "torch.", "typing_extensions.", "warnings.")


def calling_line() -> str:
    frame = sys._getframe(2)
    while (module := f"{frame.f_globals.get('__name__')}.").startswith(_PLUMBING) and frame.f_back:
        if module.startswith("torch.distributed.fsdp."):
            return "in FSDP"
        frame = frame.f_back
    path = frame.f_code.co_filename
    library = f"{module.partition('.')[0]}/" if "site-packages" in path else ""
    return f"{library}{os.path.basename(path)}:{frame.f_lineno}"
