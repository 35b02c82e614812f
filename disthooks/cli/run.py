"""`disthooks run`: hooks this process, and each one below it that becomes a rank."""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from disthooks.cli.startup import sitecustomize
from disthooks.errors import BadInput


class _Request(NamedTuple):
    """What `run` was asked for. It reaches other processes in their environment."""

    passes: str
    dump: str | None
    attach: bool
    folders: list[str]  # where the passes that the text names may be
    launcher: int  # the process that `run` started in
    receipt: str  # an empty file of the launcher's, which grows when another process is hooked


_is_hooked = False  # A forked process inherits this, together with the hooks.


def run(command: Sequence[str], module: bool, passes: str, dump: str | None, attach: bool) -> None:
    """The hooks are never removed, as the script's threads may outlive its last line."""
    target = command[0] if module else _find_script(command[0])
    sys.argv = [target, *command[1:]]
    sys.path[:1] = [os.getcwd() if module else os.path.dirname(os.path.realpath(target))]
    descriptor, receipt = tempfile.mkstemp(prefix="disthooks-run-")
    os.close(descriptor)
    folder, folders = dump and os.path.abspath(dump), [sys.path[0], os.getcwd()]
    request = _Request(passes, folder, attach, folders, os.getpid(), receipt)
    atexit.register(_remove_receipt, request)
    try:
        _hook(request)
    except (ValueError, TypeError, ImportError) as error:
        raise BadInput(str(error)) from error
    sitecustomize.watch(sys.modules[sitecustomize.C10D], text := json.dumps(request))
    paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ[sitecustomize.VARIABLE] = f"{sys.prefix}\n{text}"
    if not module:
        runpy.run_path(target, run_name="__main__")
    elif _can_run(target):
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        _leave_receipt(request)
        raise BadInput(f"there is no module {target} to run")


def on_join(text: str) -> None:
    """A process under `run` has made its default group."""
    from comms.job import presence

    presence.sign_in()
    request = _Request(*json.loads(text))
    if os.getpid() != request.launcher:
        _leave_receipt(request)
    if not _is_hooked:
        _hook(request)


def _find_script(name: str) -> str:
    """A file, or a command written in Python, such as `accelerate`."""
    if os.path.isfile(name):
        return name
    if (path := shutil.which(name)) and re.match(rb"#!.*python", Path(path).read_bytes()):
        return path
    raise BadInput(f"there is no script {name}")


def _can_run(module: str) -> bool:
    try:
        spec = importlib.util.find_spec(module) if re.match(r"[^.]", module) else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # Its package is there, and lacks something else.
        return False
    is_package = spec and spec.submodule_search_locations is not None
    return _can_run(f"{module}.__main__") if is_package else bool(spec)


def _hook(request: _Request) -> None:
    global _is_hooked
    from comms.text import warn_once
    from disthooks.compat import inductor
    from disthooks.parallel.attach import attach_all
    from disthooks.registry import HookRegistry

    sys.path += [folder for folder in request.folders if folder not in sys.path]
    hooks = HookRegistry(request.passes, dump_dir=request.dump)._snapshot()
    inductor.install_everywhere(hooks)
    if request.attach:
        attach_all(functools.partial(hooks.attach, again=False))
    _is_hooked, process = True, os.getpid()

    @atexit.register
    def speak_if_idle() -> None:
        launched = process == request.launcher and _has_receipt(request)
        if process == os.getpid() and not (hooks.used or launched):
            models = ", and ran no DDP or FSDP2 model" if request.attach else ""
            warn_once(f"the hooks never ran: the script compiled nothing with Inductor{models}")


def _leave_receipt(request: _Request) -> None:
    with contextlib.suppress(OSError):  # The launcher may have ended, or be on another host.
        os.truncate(request.receipt, 1)


def _has_receipt(request: _Request) -> bool:
    return not os.path.exists(request.receipt) or os.path.getsize(request.receipt) > 0


def _remove_receipt(request: _Request) -> None:
    if os.getpid() == request.launcher:
        Path(request.receipt).unlink(missing_ok=True)
