"""Says so, once, when the hooks or Inductor's own passes find no collective to work on."""

import time

from comms.job.job import Attachment, Job
from comms.text import warn_once
from comms.training.replicas.gradient import by_parameter
from disthooks.compat import inductor, settings, wrappers
from disthooks.errors import HIDDEN_COLLECTIVES

_PATIENCE = 60.0  # seconds without compiling, after which no new graph is to be expected
# Inductor's options that work on collectives, each with our pass that does the same job.
_COLLECTIVE_OPTIONS = {
    "bucket_all_reduces_fx": "bucket",
    "bucket_all_gathers_fx": "bucket",
    "bucket_reduce_scatters_fx": "bucket",
    "aten_distributed_optimizations.enable_overlap_scheduling": "overlap",
    "reorder_for_compute_comm_overlap": "overlap",
}


class _Expectation(Attachment):
    """Tracks whether the hooks have seen any collective in a job of several ranks."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.settled = False
        self.can_tell = False  # A cached, unchecked graph may communicate without our knowing.
        self.last_compile = time.monotonic()

    def warn_if_unmet(self) -> None:
        communicates = self.settled or self.job.communicators or by_parameter
        if self.job.monitor and self.can_tell and not communicates:
            self.settled = True
            warn_once(
                f"the hooks have seen no collective so far, though the job has {self.job.size} "
                f"ranks. {HIDDEN_COLLECTIVES}"
            )

    def tick(self) -> None:
        if inductor.is_compiling():
            self.last_compile = time.monotonic()
        elif time.monotonic() - self.last_compile > _PATIENCE:
            self.warn_if_unmet()

    def close(self) -> None:
        self.warn_if_unmet()


def compiled(job: Job, can_tell: bool) -> None:
    expectation = job.attachment(_Expectation)
    expectation.last_compile = time.monotonic()
    expectation.can_tell |= can_tell
    expectation.settled |= wrappers.inside_ddp() == "hooked"  # The script has seen to its traffic.


def accounted_for(job: Job) -> None:
    """Turns the warning off for a job with a DDP or FSDP2 model, which has its own."""
    job.attachment(_Expectation).settled = True


def saw(job: Job, collectives: int) -> None:
    expectation = job.attachment(_Expectation)
    expectation.can_tell = True
    expectation.settled |= collectives > 0
    if wrappers.inside_ddp() == "plain":
        expectation.warn_if_unmet()


def hiding_collectives() -> None:
    """Warns of Inductor's options for collectives, which do not recognize our ops."""
    for option in filter(settings.is_on, _COLLECTIVE_OPTIONS):
        ours = _COLLECTIVE_OPTIONS[option]
        warn_once(
            f"Inductor's {option} has no effect on collectives that the hooks check or rewrite. "
            f"Our {ours!r} pass, which is part of 'default', does its job. To keep Inductor's, "
            'use HookRegistry("", check_ranks=False)'
        )
