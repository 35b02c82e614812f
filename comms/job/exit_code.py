"""Makes the process report a failure when it exits."""

import ctypes


def fail() -> None:
    """Sets the exit code to 1, even from an `atexit` handler, where Python cannot change it.

    C's `exit` is called once more after Python has shut down. So all other handlers still run, and
    all files are still flushed, which `os._exit` would prevent.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
