"""Says so, once, when the hooks or Inductor's own passes find no collective to work on."""

import time
import weakref

from comms import runtime
from comms.session import Session
from comms.text import warn_once
from comms.training import replica
from disthooks.compat import inductor, settings, tracing
from disthooks.errors import HIDDEN_COLLECTIVES

_PATIENCE = 60.0  # seconds without compiling, after which no new graph is to be expected
_watches: weakref.WeakKeyDictionary[Session, "_Watch"] = weakref.WeakKeyDictionary()


class _Watch:
    def __init__(self, size: int) -> None:
        self.size = size
        self.settled = False
        self.can_tell = False  # A cached, unchecked graph may communicate without our knowing.
        self.last_compile = time.monotonic()

    def speak(self) -> None:
        if self.can_tell and not (self.settled or runtime.ever_used or replica.by_parameter):
            self.settled = True
            warn_once(
                f"the hooks have seen no collective so far, though the job has {self.size} ranks. "
                f"{HIDDEN_COLLECTIVES} Passes see DTensor's collectives, and synchronous "
                "torch.distributed calls"
            )

    def tick(self) -> None:
        if inductor.is_compiling():
            self.last_compile = time.monotonic()
        elif time.monotonic() - self.last_compile > _PATIENCE:
            self.speak()


def _watch(session: Session) -> _Watch:
    if session not in _watches:
        watch = _watches[session] = _Watch(session.size)
        if session.monitor:
            session.monitor.on_tick = watch.tick
            session.on_close.append(watch.speak)
    return _watches[session]


def compiled(session: Session, can_tell: bool) -> None:
    watch = _watch(session)
    watch.last_compile = time.monotonic()
    watch.can_tell |= can_tell


def saw(session: Session, collectives: int) -> None:
    watch = _watch(session)
    watch.can_tell = True
    watch.settled |= collectives > 0
    if session.monitor and tracing.inside_plain_ddp():
        watch.speak()


def hiding_collectives() -> None:
    """For hooks whose graphs carry collectives in our ops, which Inductor does not recognize."""
    for option, ours in settings.collective_options().items():
        warn_once(
            f"Inductor's {option} has no effect on collectives that the hooks check or rewrite. "
            f"Our {ours!r} pass, which is part of 'default', does its job. To keep Inductor's, "
            'use HookRegistry("", check_ranks=False)'
        )
