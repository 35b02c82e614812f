"""`disthooks run`: replaces this process with `python script.py`, under our `sitecustomize`."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from disthooks.cli.hooking import Request
from disthooks.cli.startup import sitecustomize
from disthooks.errors import BadInput

_CHECK = """
import json, sys
sys.path.append(sys.argv[1])
from disthooks.cli.hooking import Request
try:
    Request(*json.loads(sys.argv[2])).hooks()
except (ValueError, TypeError, ImportError) as error:
    sys.exit(str(error))
"""


def run(
    command: Sequence[str], module: bool, passes: str, dump: str | None, attach: bool
) -> NoReturn:
    target = ["-m", command[0]] if module else [_find_script(command[0])]
    folders = [] if module else [os.path.dirname(os.path.realpath(target[0]))]
    receipt = os.path.join(tempfile.gettempdir(), f"disthooks-run-{secrets.token_hex(8)}")
    dump = dump and os.path.abspath(dump)
    request = json.dumps(Request(passes, dump, attach, [*folders, os.getcwd()]))
    python, environment = [sys.executable, *_interpreter_options()], _environment()
    if passes != "default":
        _check_passes(request, python, environment)
    paths = [sitecustomize.FOLDER, environment.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment[sitecustomize.VARIABLE] = f"{sys.prefix}\n{os.getpid()}\n{receipt}\n{request}"
    os.execve(sys.executable, [*python, *target, *command[1:]], environment)


def _find_script(name: str) -> str:
    """What Python can run by this name, or a command written in Python, such as `accelerate`."""
    path = Path(name)
    if name == "-" or (any(path.glob("__main__.py*")) if path.is_dir() else path.exists()):
        return name
    if (found := shutil.which(name)) and re.match(rb"#!.*python", Path(found).read_bytes()):
        return found
    raise BadInput(f"there is no script {name}")


def _check_passes(request: str, python: Sequence[str], environment: dict[str, str]) -> None:
    """Loads the pipeline in another process, since importing torch leaves traces in this one."""
    command = [*python, "-c", _CHECK, sitecustomize.ROOT, request]
    result = subprocess.run(command, env=environment, input=b"", capture_output=True)
    if result.returncode:
        raise BadInput(result.stderr.decode(errors="replace").strip())


def _interpreter_options() -> Iterator[str]:
    """The options that this Python was started with, such as `-u` and `-W error`.

    Python would not load our `sitecustomize` under `-E`, so `_environment` does its work instead.
    """
    if sys.flags.no_site:
        raise BadInput("run needs Python's site module, which -S turns off")
    words = iter(sys.orig_argv[1:])
    for word in words:
        if word == "--check-hash-based-pycs":
            yield from (word, next(words))
            continue
        if not (match := re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word, re.S)):
            return
        switches, option, value = match.groups()
        yield from (f"-{each}" for each in switches.replace("I", "sP") if each not in "Ex")
        if option in ("c", "m"):
            return
        if option:
            yield from (f"-{option}", value or next(words))


def _environment() -> dict[str, str]:
    """The variables that this process was started with, and the ones that `run` has set."""
    environment = dict(os.environ)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        environment.pop("LC_CTYPE", None)  # Python sets it in the C locale, along with UTF-8 mode.
    if sys.flags.ignore_environment:
        return {name: value for name, value in environment.items() if not name.startswith("PYTHON")}
    return environment
