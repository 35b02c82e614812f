"""Hooks a process under `disthooks run`. Each part loads when the script first needs it.

So PyTorch's modules read the environment no earlier than they would without us.
"""

import atexit
import contextlib
import importlib.util
import json
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from disthooks.cli.startup.sitecustomize import ROOT, Process, call_with_path, try_to_hook, warn
from disthooks.compat import events

if TYPE_CHECKING:
    from comms.dispatch.plain.kernel import Kernel
    from disthooks.driver.snapshot import Snapshot


class Request(NamedTuple):
    """What `run` was asked for. It reaches each process in the environment."""

    passes: str
    dump: str | None
    attach: bool
    folders: list[str]  # where the passes that the text names may be

    def route(self) -> str:
        """That of plain collectives. They may begin long before the passes are loaded."""
        route = "backend"
        for name in map(str.strip, self.passes.split(",")):
            if name in ("default", "same_host", "-same_host"):
                route = "backend" if name.startswith("-") else "same_host"
        return route

    def hooks(self) -> "Snapshot":
        def load() -> "Snapshot":
            _import_comms()
            from disthooks.registry import HookRegistry

            return HookRegistry(self.passes, dump_dir=self.dump)._snapshot()

        return call_with_path([ROOT, *self.folders], load)


def _import_comms() -> None:
    """A script may have a module of that name. That is not ours to run, or to replace."""
    spec = importlib.util.find_spec("comms")
    if spec and not os.path.samefile(os.path.dirname(spec.origin or ROOT), f"{ROOT}/comms"):
        raise ImportError(f"{spec.origin} hides the package comms, which the hooks need")
    importlib.import_module("comms.job")


class Hooking:
    """The hooks of one process. A forked process inherits them, and they are never removed."""

    def __init__(self, process: Process) -> None:
        self._process, self._request = process, Request(*json.loads(process.request))
        self._hooks: Snapshot | None = None
        self._kernel: Kernel | None = None
        self._lock = threading.RLock()
        self._is_watching = self._has_tried = False
        self.close_job: Callable[[], object] = lambda: None
        self._rank_id: int | None = None  # of the process that made a default group

    def watch_compiler(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            events.before_compiling(self._process.after_import, self._install_once)

    def join(self) -> None:
        """This process has made its default group."""
        call_with_path([ROOT], _import_comms)
        from comms.dispatch.plain.kernel import Kernel
        from comms.job import presence, state
        from disthooks.parallel import model_numbers

        is_first, self._rank_id = self._rank_id is None, os.getpid()
        atexit.unregister(state.close_at_exit)  # The script's own exit handlers may need the job.
        self.close_job = state.close_at_exit
        self.watch_compiler()
        if is_first and self._request.attach:
            model_numbers.follow_construction(self._process.after_import)
            events.on_first_use(self._process.after_import, self._attach)
            events.use_hooks_in_python(self._process.after_import)
        if not self._process.runs_the_script():
            with contextlib.suppress(OSError):  # The script may have ended, or be on another host.
                os.kill(self._process.script_id, 0)
                open(self._process.receipt, "x").close()
        presence.sign_in()
        if (job := state.current()).has_attachment(Kernel):
            self._kernel = job.attachment(Kernel)
            self._kernel.route = self._request.route() if self._request.attach else None

    def _install_once(self) -> None:
        with self._lock:
            if not self._has_tried:
                self._has_tried = True
                try_to_hook(self._install)

    def _install(self) -> None:
        hooks = self._request.hooks()
        from disthooks.driver import compiling

        compiling.install_everywhere(hooks)
        self._hooks = hooks

    def _attach(self, model: Any) -> None:
        self._install_once()
        if self._hooks:
            self._hooks.attach(model, again=False)

    def warn_if_idle(self) -> None:
        is_idle = not self._hooks.used if self._hooks else not self._has_tried
        # The default passes have done their part if the script's own collectives were carried.
        kernel = self._kernel
        if kernel and kernel.route and kernel.has_seen_any and self._request.passes == "default":
            return
        if (
            is_idle
            and not (kernel and kernel.job.rank)
            and os.getpid() in (self._process.script_id, self._rank_id)
        ):
            models = ", and ran no DDP or FSDP2 model" if self._request.attach else ""
            warn(f"the hooks never ran: the script compiled nothing with Inductor{models}")
