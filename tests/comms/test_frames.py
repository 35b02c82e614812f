"""Reading other threads' frames leaves the interpreter, and the script's settings, as they were."""

import gc
import os
import sys
import threading
import time

import pytest

from comms import frames
from tests.helpers import on_ranks


@pytest.fixture
def thresholds():
    before = gc.get_threshold()
    yield before
    gc.set_threshold(*before)
    gc.enable()


def descend(depth, there, leave):
    if depth:
        return descend(depth - 1, there, leave)
    there.set()
    return leave.wait()


@pytest.mark.parametrize(
    "read", [frames.of_thread, lambda thread: frames.of_other_threads()[thread.ident]]
)
def test_no_collection_starts_during_a_reading(read, thresholds):
    def note(*_):
        interrupted.add(sys._getframe(1).f_code.co_name)

    there, leave, interrupted = threading.Event(), threading.Event(), set()
    (thread := threading.Thread(target=descend, args=(30, there, leave))).start()
    there.wait()
    gc.set_threshold(1, 10**9)
    gc.callbacks.append(note)
    try:
        stack = [frame for frame in read(thread) if frame.f_code is descend.__code__]
        depths = [frames.locals_of(frame)["depth"] for frame in stack]
    finally:
        gc.callbacks.remove(note)
        leave.set()
        thread.join()
    assert depths == list(range(31))
    assert interrupted
    assert not interrupted & {"_innermost", "outward_from"}
    assert gc.get_threshold()[0] == 1


def test_what_the_script_sets_meanwhile_stays(thresholds, monkeypatch):
    def script_runs(current_frames=sys._current_frames):
        gc.disable()
        gc.set_threshold(123)
        return current_frames()

    monkeypatch.setattr(sys, "_current_frames", script_runs)
    frames.of_other_threads()
    assert (gc.isenabled(), gc.get_threshold()) == (False, (123, *thresholds[1:]))


def fork_during_a_reading():
    before, current_frames, has_begun = gc.get_threshold(), sys._current_frames, threading.Event()

    def slowly():
        has_begun.set()
        time.sleep(0.2)
        return current_frames()

    sys._current_frames = slowly
    threading.Thread(target=frames.of_other_threads).start()
    has_begun.wait()
    if not (child := os.fork()):
        os._exit(0 if gc.get_threshold() == before and not frames.of_other_threads() else 1)
    return os.waitpid(child, 0)[1]


def test_a_forked_worker_collects_its_garbage():
    assert on_ranks(fork_during_a_reading, 1, timeout=60) == [0]
