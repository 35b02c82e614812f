"""Names the folder in which each rank keeps its records of one run of a job."""

import contextlib
import functools
import os
import re
import secrets
import time
from pathlib import Path

import torch.distributed as dist

from comms import compat
from comms.job.job import Attachment, Job


class RunName(Attachment):
    """The run's name. All ranks take the proposal of the first rank that needs it."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        name = proposal()
        if job.monitor:
            key = f"disthooks/dump/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
            with contextlib.suppress(dist.DistError):
                name = compat.default_store().compare_set(key, "", name).decode()
        self.name = re.sub(r"[^0-9A-Za-z.-]", "_", name)


@functools.cache
def proposal() -> str:
    now = time.time()
    second = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    return f"{second}.{int(now % 1 * 1000):03}-{secrets.token_hex(2)}"


def write_whole(path: Path, text: str) -> None:
    """Replaces a file atomically, so that a job that is killed leaves no half of it."""
    partial = path.with_name(f".{path.name}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
