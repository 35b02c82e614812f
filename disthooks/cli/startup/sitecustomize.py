"""Python loads this in the process that `disthooks run` starts, and in each process below it.

It only waits for PyTorch to be imported, and then passes events to `disthooks.cli.hooking`. Until
then it imports no module that the script could have a file of its own for. Any version of Python
may read it, so its syntax is old.
"""

import atexit
import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Its lines are this Python's prefix, and then the arguments of `Process`.
VARIABLE = "DISTHOOKS_RUN"
FOLDER = os.path.dirname(os.path.abspath(__file__))
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(FOLDER)))  # It holds our two packages.
_HOOKING = "disthooks.cli.hooking"


def call_with_path(folders: "list[str]", function: "Callable[[], Any]") -> "Any":
    """Calls the function with the folders at the end of `sys.path`, and then takes them out."""
    added = [folder for folder in folders if folder not in sys.path]
    sys.path.extend(added)
    try:
        return function()
    finally:
        for folder in filter(sys.path.__contains__, added):
            sys.path.remove(folder)


class _ImportWatcher:
    """An entry of `sys.meta_path` that calls a listener once a module has been imported."""

    def __init__(self) -> None:
        self._listeners: dict[str, list[Callable[[Any], object]]] = {}

    def after_import(self, name: str, listener: "Callable[[Any], object]") -> None:
        if name in sys.modules:
            __import__(name)  # Another thread may still be importing it.
            listener(sys.modules[name])
        else:
            self._listeners.setdefault(name, []).append(listener)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self._listeners:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if not (spec and spec.loader):
            return spec
        execute = spec.loader.exec_module

        def execute_and_tell(module: "Any") -> None:
            execute(module)
            for listener in self._listeners.pop(module.__name__, ()):
                try_to_hook(listener, module)

        spec.loader.exec_module = execute_and_tell
        return spec


class Process:
    """This process, as one of those under `run`."""

    def __init__(self, script_id: str, receipt: str, request: str) -> None:
        self.script_id = int(script_id)  # of the process that `run` started
        self.receipt = receipt  # Ranks below that process make this file, to say they were hooked.
        self.request = request  # what `run` was asked for
        watcher = _ImportWatcher()
        sys.meta_path.insert(0, watcher)
        self.after_import = watcher.after_import
        self._hooking: Any = None
        atexit.register(self._exit)  # The first to be registered is the last to run.
        self.after_import("torch.distributed.distributed_c10d", self._watch_default_group)
        if self.runs_the_script():
            self.after_import("torch", lambda _: self._tell("watch_compiler"))

    def runs_the_script(self) -> bool:
        return os.getpid() == self.script_id

    def _watch_default_group(self, c10d: "Any") -> None:
        update = c10d._update_default_pg

        def update_and_tell(group: object) -> None:
            update(group)
            if group is not None:
                self._tell("join")

        c10d._update_default_pg = update_and_tell

    def _exit(self) -> None:
        """After an exception it imports nothing, which could make Python forget a Ctrl-C."""
        failed = hasattr(sys, "last_value") or sys.argv[:1] == ["-m"]  # or found no module
        if self.runs_the_script() and os.path.exists(self.receipt):
            os.remove(self.receipt)
        elif not failed and (self._hooking or self.runs_the_script()):
            self._tell("warn_if_idle")
        if self._hooking:
            self._hooking.close_job()

    def _tell(self, event: str) -> None:
        try_to_hook(lambda: getattr(self._load_hooking(), event)())

    def _load_hooking(self) -> "Any":
        if not self._hooking:
            call_with_path([ROOT], lambda: __import__(_HOOKING))
            self._hooking = sys.modules[_HOOKING].Hooking(self)
        return self._hooking


def try_to_hook(function: "Callable[..., object]", *arguments: object) -> None:
    """Calls the function. Its failure gives a warning, and does not reach the script."""
    try:
        function(*arguments)
    except Exception as error:
        warn("this process goes on without hooks, after " + repr(error))


def warn(message: str) -> None:
    """Logs a warning without importing `comms`, which would import torch."""
    __import__("logging").getLogger("disthooks").warning("disthooks: %s", message)


def _load_the_one_that_this_hides() -> None:
    ours = sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != FOLDER]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _prefix, *_rest = os.environ.get(VARIABLE, "").split("\n")
    if _prefix == sys.prefix:
        Process(*_rest)
    _load_the_one_that_this_hides()
