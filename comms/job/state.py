"""Begins a `Job` with the default process group, and ends it with that group or the process."""

import atexit
import os
import sys
import threading
from collections.abc import Sequence

import torch.distributed as dist

from comms import compat
from comms.agreement import database_store
from comms.job import exit_code
from comms.job.job import Attachment, Job
from comms.text import optional

# Each job of several ranks begins with one of each of these.
FROM_THE_START: list[type[Attachment]] = []
# The latest job, which may have died since. Only a caller that checks its groups may read this.
latest: Job | None = None
_lock = threading.RLock()
# Hooks that are installed. While there are any, a job begins as soon as its default group does.
installations: set[object] = set()


def current() -> Job:
    """The job of the default process group, begun if need be."""
    global latest
    with _lock:
        if latest is None or not latest.is_live():
            close_without_raising(None)
            if not dist.is_initialized():
                raise RuntimeError("there is no process group yet: call init_comms() first")
            assert dist.group.WORLD is not None
            latest = Job(dist.group.WORLD)
            for kind in FROM_THE_START if latest.size > 1 else ():
                with optional("watching the script's own collectives"):
                    latest.attachment(kind)
        return latest


def attach() -> Job | None:
    """`current`, where a process group exists."""
    return current() if dist.is_initialized() else None


def close(
    cause: BaseException | None, ending: Sequence[dist.ProcessGroup] = ()
) -> RuntimeError | None:
    global latest
    with _lock:
        job, latest = latest, None
    return job.close(cause, ending) if job and not job.is_inherited() else None


def close_without_raising(
    cause: BaseException | None, ending: Sequence[dist.ProcessGroup] = ()
) -> None:
    """A mismatch that nothing has raised is in the log. It then makes the exit code non-zero."""
    if close(cause, ending):
        exit_code.fail()


def _begin_with_the_group() -> None:
    if installations:
        with optional("joining the job"):
            current()


def _close_with_the_group(aborted: bool) -> None:
    abort = RuntimeError("it aborted its process groups") if aborted else None
    close_without_raising(sys.exception() or abort)
    database_store.leave(dist.group.WORLD)


def uncaught_exception() -> BaseException | None:
    return getattr(sys, "last_value", None)


def close_at_exit() -> None:
    close_without_raising(uncaught_exception())


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
atexit.register(close_at_exit)
# By the time that anything else noticed, the script might have made its next group and store.
compat.follow_default_group(_begin_with_the_group, _close_with_the_group)
