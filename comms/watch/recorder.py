"""Times each call of a collective. `Recorder.write` writes the times down.

A call can block the step twice: while it starts, and while it is waited for. The sum of the two
goes to `Steps`, for the warning of a late rank. With a profile on, the whole `Record` goes there.
Only `dispatch/quick_path.py`, which a profile turns off, adds to `Steps` by itself.
"""

import itertools
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from comms.codecs import clock
from comms.compat import autograd
from comms.job.job import Attachment, Job, Table
from comms.text import optional
from comms.transport.backend import thread_traffic
from comms.transport.base import Outcome, Transfer
from comms.watch import codec_error, profile
from comms.watch.device import DeviceClock
from comms.watch.gradients import Gradients
from comms.watch.lateness import Lateness
from comms.watch.steps import Steps
from comms.watch.totals import Site

T = TypeVar("T")
_SUMS = ("sum", "avg", "premul_sum")


class _DeviceClocks(Table[str, DeviceClock]):
    """By type of device. All groups share one, so that their times are on one clock."""


class Recorder:
    """Records the collectives that the ranks of one group run in one order, on one device."""

    def __init__(
        self, job: Job, group: dist.ProcessGroup, name: str, device: str, on_stream: bool
    ) -> None:
        """`on_stream` says that a wait holds up the device's stream, and not the host."""
        self.steps, self.numbers = job.attachment(Steps), itertools.count()
        clocks = job.attachment(_DeviceClocks).items
        self.device_clock = clocks.setdefault(device, DeviceClock(device)) if on_stream else None
        self.profile: profile.Profile | None = None
        if device and group.size() > 1 and profile.is_wanted():
            self.profile = job.attachment(profile.Profile)
            self._gradients = job.attachment(Gradients)
        self._name, self._group_name = name, group.group_name
        self.ranks = name.partition("/")[0]  # Groups of the same ranks are judged together.
        job.attachment(Lateness)

    def site(self, **about: Any) -> Site | None:
        """A place in the program that runs a collective. None without a profile."""
        return self.profile.site(self._name, self._group_name, **about) if self.profile else None

    def write(
        self, site: Site | None, nbytes: int, began: float, timer: "Timer | None" = None
    ) -> None:
        """Without a `timer`, the call has blocked this thread from `began` until now."""
        if timer:
            interval, number, step = timer.interval, timer.number, timer.step
            started, awaited, ended = timer.started, timer.awaited, timer.ended
        else:
            steps, number = self.steps, next(self.numbers)
            if not steps.runs_on_this_thread():
                return
            (interval := steps.interval).calls[self.ranks] += 1
            step, started = steps.number, monotonic()
            awaited = ended = started
        interval.blocked[self.ranks] += started - began + ended - awaited
        if site and self.profile:
            codec, sent = (timer.codec, timer.sent) if timer else (0.0, 0)
            record = (site, number, step, nbytes, began, started, awaited, ended, codec, sent)
            self.profile.add(record)

    def begin(self, site: Site | None, nbytes: int, number: int | None = None) -> "Timer | None":
        """For a call that is about to start. None if it is not to be timed.

        A send or a receive brings its own `number`, as only two ranks take part in it.
        """
        steps, is_collective = self.steps, number is None
        number = next(self.numbers) if number is None else number
        if not steps.runs_on_this_thread():
            return None
        steps.interval.calls[self.ranks] += is_collective
        if not self.device_clock:
            return Timer(self, site, nbytes, number)
        if site or steps.may_time_devices:
            return StreamTimer(self, site, nbytes, number)
        steps.interval.has_untimed_waits = True
        return None

    def check_gradients(self, site: Site | None, inputs: Sequence[Tensor]) -> None:
        """For a call that is about to start. Any sum may hold gradients."""
        if site and site.about["op"] in _SUMS:
            self._gradients.check(site, self._group_name, inputs)

    def sample_codec_error(self, site: Site, inputs: Sequence[Tensor]) -> None:
        site.calls += 1
        if not (self.profile and site.codec and codec_error.is_due(site.calls - 1)):
            return
        names, kind = site.about["names"], site.about["kind"]
        if len(names) != len(inputs):
            names = [f"{kind} {site.about['source']}".strip()] * len(inputs)
        elif kind == "all_gather":
            names = [f"{name} (gathered)" for name in names]
        with optional("measuring the codec's error"):
            self.profile.errors.sample(inputs, names, site.codec)


class Timer:
    """The times of one call so far, by the host's clock."""

    def __init__(self, recorder: Recorder, site: Site | None, nbytes: int, number: int) -> None:
        self._recorder, self._site, self._nbytes, self.number = recorder, site, nbytes, number
        self.interval, self.step = recorder.steps.interval, recorder.steps.number
        self.codec, self.sent = -clock.seconds, -thread_traffic.sent
        self.began = self.started = self.awaited = self.ended = monotonic()

    def has_started(self) -> None:
        self.started = self.awaited = self.ended = monotonic()
        self.codec, self.sent = self.codec + clock.seconds, self.sent + thread_traffic.sent

    def counting_bytes(self, outcome: Outcome) -> Outcome:
        """Later steps send too, perhaps from another thread."""
        if not self._site or isinstance(outcome, list) or not outcome.continues_on:
            return outcome
        finish = outcome.finish

        def counted() -> Outcome:
            sent, following = thread_traffic.sent, finish()
            self.sent += thread_traffic.sent - sent
            return self.counting_bytes(following)

        return Transfer(outcome.work, counted, outcome.continues_on)

    def wait(self, wait: Callable[[], T]) -> T:
        """Times `wait`, and ends the call."""
        self.mark_wait()
        coding, result = clock.seconds, wait()
        self.mark_end()
        self.codec += clock.seconds - coding
        self.end()
        return result

    def mark_wait(self) -> None:
        self.awaited = monotonic()

    def mark_end(self) -> None:
        self.ended = monotonic()

    def end(self) -> None:
        self._recorder.write(self._site, self._nbytes, self.began, self)

    def has_untimed_wait(self) -> None:
        self.interval.has_untimed_waits = True
        if self._site:
            self._site.has_untimed_waits = True

    def end_untimed(self) -> None:
        self.has_untimed_wait()
        self.end()

    def wait_for_future(self, future: Any) -> None:
        """A wait for a future happens in C++, out of our sight.

        DDP waits for the futures of a backward pass in a callback at the end of that pass. So two
        callbacks of ours, one ahead of DDP's and one behind it, take the time.
        """
        if future.done() and not self._recorder.device_clock:
            self.end()
        elif autograd.is_in_backward_node():
            self._recorder.steps.job.attachment(_EndOfBackward).add(self, future)
        else:
            self.end_untimed()


class StreamTimer(Timer):
    """The times of one call on a GPU's current stream. They are read once the GPU has got there."""

    def __init__(self, recorder: Recorder, site: Site | None, nbytes: int, number: int) -> None:
        super().__init__(recorder, site, nbytes, number)
        assert recorder.device_clock
        self._clock = recorder.device_clock
        self._marks = [self._clock.mark()]
        self._link_marks: list[Any] = []  # before and after each wait for the link

    def has_started(self) -> None:
        super().has_started()
        self.mark_wait()

    def mark_wait(self) -> None:
        self._marks.append(self._clock.mark())

    mark_end = mark_wait

    def wait_for_link(self, work: dist.Work) -> None:
        """The stream runs nothing of ours but these waits and the codec, whose time is the rest."""
        if not (self._site and self._site.codec):
            work.wait()
            return
        before = self._clock.mark()
        work.wait()
        self._link_marks += before, self._clock.mark()

    def end(self) -> None:
        def read(times: list[float]) -> None:
            self.began, self.started, self.awaited, self.ended = times[:4]
            if self._site and self._site.codec:
                on_link = sum(times[5::2]) - sum(times[4::2])
                self.codec = max(times[1] - times[0] + times[3] - times[2] - on_link, 0.0)
            Timer.end(self)

        marks = [*self._marks, *self._marks[-1:] * 2][:4] + self._link_marks
        if None in marks:
            self._recorder.steps.missed.add("collectives in CUDA graphs")
        self._clock.when_passed(marks, read)


class _EndOfBackward(Attachment):
    """Gives the time of the callbacks that end a backward pass to the last future of that pass."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._latest: dict[int, tuple[Timer, Any]] = {}  # by backward pass

    def add(self, timer: Timer, future: Any) -> None:
        backward = autograd.backward_id()
        if earlier := self._latest.get(backward):
            earlier[0].end()
        else:
            autograd.after_backward(lambda: self._begin_waiting(*self._latest.pop(backward)))
        self._latest[backward] = timer, future

    def _begin_waiting(self, timer: Timer, future: Any) -> None:
        def stop() -> None:
            if not future.done():  # It is for the script to wait for, at some later time.
                return timer.end_untimed()
            timer.mark_end()
            timer.end()

        if future.done() and not isinstance(timer, StreamTimer):
            return timer.end()
        timer.mark_wait()
        autograd.after_backward(stop)
