"""Lets the ranks of a group settle whether all of them have attached a model."""

import contextlib

import torch.distributed as dist

from comms.agreement.question import Question
from comms.job import state
from comms.job.job import ledger_name
from comms.polling import spacing, wait_briefly
from comms.text import warn_once

# Seconds to wait for the other ranks' votes. A rank that never attaches casts none, and the check
# names that rank once the model's first collective has started.
_PATIENCE = 10.0
_ALL = "all"  # the outcome if no rank declines; otherwise it is the first rank that did


class AttachVote:
    """One rank's vote on one model. If any rank declines, all leave the model to PyTorch.

    A rank votes when it attaches, and asks for the result only at the model's first collective. So
    a rank that runs a forward pass alone waits for nobody. If the store fails, the vote passes.
    """

    def __init__(self, title: str) -> None:
        """`title` names the model in the log."""
        self._title = title
        self._question: Question | None = None  # until its outcome has been read
        self._passed, self._pause = True, 0.0

    def cast(self, group: dist.ProcessGroup, model: str, attached: bool) -> None:
        """`model` is a label that all ranks of the group have for it."""
        job = state.current()
        self._passed, self._pause = attached, spacing(job.size)
        if not job.monitor:
            return
        root, topic = job.monitor.store.root, f"attach/{ledger_name(group)}/{model}"
        with contextlib.suppress(RuntimeError, OSError):
            attempt = root.add(f"{topic}/rank {job.rank}", 1)  # A restarted job finds its old keys.
            question = Question(root, f"{topic}/{attempt}", dist.get_process_group_ranks(group))
            if attached:
                question.answer(job.rank, None)
                self._question = question
            else:
                question.decide(job.rank)

    def passed(self) -> bool:
        if question := self._question:
            with contextlib.suppress(RuntimeError, OSError):
                wait_briefly(
                    lambda: question.is_answered() or question.outcome() is not None,
                    _PATIENCE,
                    self._pause,
                )
                self._passed = (outcome := question.decide(_ALL)) == _ALL
            self._question = None
            if not self._passed and dist.is_initialized() and dist.get_rank() == 0:
                warn_once(f"left {self._title} alone after all, as rank {outcome} did")
        return self._passed
