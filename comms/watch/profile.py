"""Collects this rank's measurements, and keeps `profile.json` up to date. Never stops a job."""

import itertools
import json
import operator
import os
import threading
import time
from collections import deque
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from comms import compat
from comms.agreement.diagnosis import Verdict
from comms.agreement.plan import digest
from comms.job.job import Attachment, Job
from comms.job.run_name import RunName, write_whole
from comms.process import host_identity
from comms.text import optional, warn_once
from comms.watch.codec_error import CodecErrors
from comms.watch.steps import Steps
from comms.watch.totals import Record, Site, Totals

FORMAT = 1
VARIABLE = "DISTHOOKS_PROFILE"
_MOST_SITES = 2048
_BATCH = 512  # Adding up many at a time keeps that code out of the model's way.
_LONGEST_PERIOD = 32  # seconds between writes
_MOST_FINDINGS, _LONGEST_FINDING = 32, 20_000  # characters
_jobs = itertools.count(1)


def is_wanted() -> bool:
    return bool(os.environ.get(VARIABLE))


def keep_finding(job: Job, key: str, kind: str, text: str) -> None:
    """Puts a message into the profile, if there is one, in place of any other with that key."""
    if job.has_attachment(Profile):
        job.attachment(Profile).keep(key, kind, text)


class _StepEnd(NamedTuple):
    number: int
    following: int
    now: float
    compiled: float


class Profile(Attachment):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._steps, self.errors = job.attachment(Steps), CodecErrors()
        run, number = job.attachment(RunName).name, next(_jobs)
        run += f"-{number:03}" if number > 1 else ""  # A process may make one world after another.
        self._folder = Path(os.environ[VARIABLE], f"rank{job.rank}", run).absolute()
        self._sites: dict[object, Site] = {}
        self._totals = Totals(monotonic(), compat.seconds_compiling())
        self._unadded: deque[tuple[Any, ...]] = deque()
        self._lock = threading.RLock()
        self._findings: dict[str, dict[str, Any]] = {}
        self._changed, self._is_closed, self._wake = True, False, threading.Event()
        self._steps.on_step = self._end_step
        self._writer = threading.Thread(
            target=self._keep_writing, name="disthooks-profile", daemon=True
        )
        self._writer.start()

    def site(self, group: str, raw_name: str, **about: Any) -> Site:
        title = self.job.reporter.titles().get(raw_name, raw_name)
        dtype = str(about["dtype"]).removeprefix("torch.")
        about = {"group": group, "group_name": title, **about, "dtype": dtype}
        with self._lock:
            if tuple(about.values()) not in self._sites and len(self._sites) >= _MOST_SITES:
                about |= {"source": "other places", "names": ()}
            return self._sites.setdefault(tuple(about.values()), Site(len(self._sites), about))

    def keep(self, key: str, kind: str, text: str) -> None:
        """The writer's thread does the writing, since the file system may be what hangs."""
        finding = {"key": key, "kind": kind, "time": time.time(), "text": text[:_LONGEST_FINDING]}
        with self._lock:
            self._findings.pop(key, None)
            self._findings[key], self._changed = finding, True
            if (
                len(self._findings) > _MOST_FINDINGS
            ):  # The oldest pause makes room, if there is one.
                del self._findings[min(self._findings, key=self._is_no_pause)]
        self._wake.set()

    def _is_no_pause(self, key: str) -> bool:
        return bool(self._findings[key]["kind"] != "pause")

    def fail(self, verdict: Verdict) -> None:
        self.keep(f"failure {verdict.only_for}", "failure", verdict.text)

    def add(self, item: tuple[Any, ...]) -> None:
        """Takes a step's end, or a `Record`'s fields. A plain tuple is quicker to make."""
        self._unadded.append(item)
        if len(self._unadded) >= _BATCH:
            with optional("adding up the profile"):
                self._add_up()

    def _end_step(self, step: int) -> None:
        self.add(_StepEnd(step, self._steps.number, monotonic(), compat.seconds_compiling()))

    def _add_up(self) -> None:
        with self._lock:
            items = [self._unadded.popleft() for _ in range(len(self._unadded))]
            self._changed |= bool(items)
            records = [Record(*each) for each in items if not isinstance(each, _StepEnd)]
            self._totals.add(sorted(records, key=operator.attrgetter("step")))
            for end in (each for each in items if isinstance(each, _StepEnd)):
                self._totals.end_step(*end)

    def _keep_writing(self) -> None:
        """Where clocks agree, ranks write at one moment, and so hold each other up only once."""
        began, period = monotonic(), 1
        while True:
            self._wake.wait(period - time.time() % period)
            self._wake.clear()
            if self._is_closed:
                return
            with optional("writing the profile"):
                self._write(finished=False)
            if period < min((monotonic() - began) / 8, _LONGEST_PERIOD):
                period *= 2

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._writer.join(timeout=10)
        self._steps.on_step, self._changed = None, True
        self._write(finished=True)

    def _write(self, finished: bool) -> None:
        self._add_up()
        with self._lock:
            if not self._changed:
                return
            self._changed = False
            record = {
                "format": FORMAT,
                "rank": self.job.rank,
                "world_size": self.job.size,
                "host": f"{digest(host_identity() or self.job.rank):x}",
                "finished": finished,
                "sites": [site.to_json() for site in self._sites.values()],
                "unseen": self._steps.unseen(),
                "findings": list(self._findings.values()),
                "errors": self.errors.to_json(),
                **self._totals.to_json(),
            }
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(self._folder / "profile.json", json.dumps(record, separators=(",", ":")))
        except OSError as error:
            root = self._folder.parents[1]
            warn_once(f"the profile cannot go to {root}, and the job goes on: {error.strerror}")
