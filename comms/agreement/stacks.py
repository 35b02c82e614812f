"""Samples the Python stack of the thread that runs this rank's steps."""

import math
import re
import sys
import threading
from collections import deque
from time import monotonic
from types import FrameType

from comms import compat, frames
from comms.agreement import status
from comms.agreement.status import Frame

_MOST_FRAMES = 64
_KEPT_SHARE = 0.8  # of a long wait. Samples of that age were surely taken during it.
# Modules whose frames only start the script, or pass a call on.
_HIDDEN = re.compile(
    r"(runpy|comms|disthooks|threading|multiprocessing\.(forkserver|spawn|process|popen_fork))\b"
    r"|torch\.(nn\.modules\.module|utils\._contextlib|_dynamo\.eval_frame|_functorch|_inductor)\b"
)
# As `module:function`. Some of these modules also have wrappers that run compiled code.
_COMPILERS = re.compile(
    r"torch\._dynamo\.convert_frame|torch\._inductor\.(async_compile|codecache)"
    r"|torch\._inductor\.\S*:\w*(compile|autotun)|torch\._functorch\.aot_autograd:(?!forward)"
    r"|torch\.utils\.cpp_extension|triton\.(compiler|runtime\.autotuner:_bench)|comms\.native"
)
_JOINING = ("join", "_wait_for_tstate_lock")
_NOT_THE_SCRIPT = {"comms", "disthooks", *sys.stdlib_module_names}

_Line = tuple[str, int, str]  # a path, a line number and a function


class Stacks:
    """For the monitor's thread, which takes a sample at each tick while any rank is blocked."""

    def __init__(self) -> None:
        self.thread = threading.main_thread().ident  # or that of the latest optimizer's step
        self.helper: int | None = None  # the latest other thread that has communicated
        self._samples: deque[tuple[float, list[_Line]]] = deque()
        self._compiled = -math.inf

    def sample(self) -> None:
        now = monotonic()
        places = [(_module_of(each), each.f_code, each.f_lineno) for each in self._frames()]
        if any(_COMPILERS.match(f"{module}:{code.co_name}") for module, code, _ in places):
            self._compiled = now
        lines = [
            (_short_path(code.co_filename), line or 0, code.co_name)
            for module, code, line in places
            if not (_HIDDEN.match(module) or module == "None")  # Generated code has no module.
        ]
        del lines[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2]
        self._samples.append((now, lines))
        while self._samples[0][0] < now - _KEPT_SHARE * status.LONG_WAIT:
            self._samples.popleft()

    def has_compiled(self) -> bool:
        """Whether a sample within the time of a long wait has found a compiler at work."""
        return not status.is_long_ago(self._compiled)

    def latest(self) -> list[Frame]:
        """Outermost first. No source is read, since a file system may be what hangs."""
        stack, alike = [], [lines for _, lines in self._samples]
        for depth, (path, line, function) in enumerate(alike[-1]):
            alike = [
                each for each in alike if each[depth:] and each[depth][::2] == (path, function)
            ]
            stack.append((path, line, function, sorted({each[depth][1] for each in alike})))
            alike = [each for each in alike if each[depth][1] == line]
        return stack

    def waits_for_a_thread(self) -> bool:
        """Whether the steps' thread is blocked on a lock, a queue, a future or a `join`."""
        return _is_in("threading", self._own(frames.of_other_threads()))

    def _own(self, running: dict[int, list[FrameType]]) -> list[FrameType]:
        return running.get(self.thread or 0) or running.get(threading.main_thread().ident or 0, [])

    def _frames(self) -> list[FrameType]:
        """The frames of a thread that works for this one follow: autograd's, or one it joins."""
        running = frames.of_other_threads()
        own, workers = self._own(running), list[FrameType]()
        if own and own[0].f_code.co_name == "_engine_run_backward":
            started = {t.ident for t in threading.enumerate() if not compat.is_native(t)}
            workers = next((stack for ident, stack in running.items() if ident not in started), [])
        elif _is_in("threading", own) and own[0].f_code.co_name in _JOINING:
            workers = running.get(self.helper or 0, [])
        return own[::-1] + workers[::-1]


def is_idle_worker(thread: threading.Thread) -> bool:
    """Whether it belongs to a `ThreadPoolExecutor`, and has no task."""
    return _is_in("concurrent.futures.thread", frames.of_thread(thread))


def runs_the_scripts_code(thread: threading.Thread) -> bool:
    """Whether any of its frames is outside Python's library, installed packages and ours."""
    return any(
        _module_of(frame).partition(".")[0] not in _NOT_THE_SCRIPT
        and "-packages/" not in frame.f_code.co_filename
        for frame in frames.of_thread(thread)
    )


def _is_in(module: str, stack: list[FrameType]) -> bool:
    return bool(stack) and _module_of(stack[0]) == module


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _short_path(path: str) -> str:
    """From the package on, or else the last two names, so that it is the same on all hosts."""
    _, is_installed, inner = path.rpartition("-packages/")
    return inner if is_installed else "/".join(path.split("/")[-2:])
