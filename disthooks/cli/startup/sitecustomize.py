"""Python loads this in each process that a script under `disthooks run` starts.

It imports nothing heavy, and does nothing until the process makes a process group. Any version of
Python may read it, so its syntax is old.
"""

import importlib
import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than all the rest.
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "DISTHOOKS_RUN"  # this Python's prefix, a newline, and what `run` was asked for
C10D = "torch.distributed.distributed_c10d"


def watch(c10d: "Any", request: str) -> None:
    """Hooks this process when it makes its default group, under whatever name it calls that."""
    update = c10d._update_default_pg

    def update_and_tell(group: object) -> None:
        update(group)
        if group is not None:
            importlib.import_module("disthooks.cli.run").on_join(request)

    c10d._update_default_pg = update_and_tell


class _Finder:
    """Finds no module by itself. It has `watch` follow the import of torch.distributed."""

    def __init__(self, request: str) -> None:
        self._request = request

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != C10D:
            return None
        sys.meta_path.remove(self)
        spec = importlib.import_module("importlib.util").find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_watch(module: object) -> None:
            execute(module)
            watch(module, self._request)

        spec.loader.exec_module = execute_and_watch
        return spec


def _load_the_one_that_this_hides() -> None:
    here, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    _prefix, _, _request = os.environ.get(VARIABLE, "").partition("\n")
    if _prefix == sys.prefix:
        sys.meta_path.insert(0, _Finder(_request))
    _load_the_one_that_this_hides()
