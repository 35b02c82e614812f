"""Loaded by the processes that tests start, to make their imports and compilations quicker."""

import gc
import sys


class WhenInductorLoads:
    """Installs `tests/kernels.py` in a process that compiles, and imports nothing in any other."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch._inductor.async_compile":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests import kernels

            kernels.install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, WhenInductorLoads)
gc.set_threshold(100_000)  # Importing and tracing make little garbage.
