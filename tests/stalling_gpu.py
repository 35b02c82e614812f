"""A model of streams that run behind the host, and that stand still as NCCL's do in a hang.

`stream_model.py` computes every value at once, and so cannot hang. Here each stream is a thread
that takes its collectives in order, on Gloo. Other ops still run at once, so values mean nothing.
As on NCCL, a blocking call is queued on the current stream, an asynchronous one on its group's own,
and a wait holds up only the stream. An abort ends all waits with no error.
"""

import contextlib
import queue
import threading
import time
import types

import torch
import torch.distributed as dist

from comms import compat
from comms.compat import autograd, c10d
from comms.dispatch import streams
from comms.job import teardown
from tests.ranks.test_nccl_path import take_gloo_for_nccl


class Stream:
    def __init__(self):
        self._queue = queue.SimpleQueue()
        self.launch = self._queue.put
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            self._queue.get()()

    def record_event(self):
        (event := Event()).record(self)
        return event

    def wait_event(self, event):
        self.launch(event.passed.wait)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        self.record_event().passed.wait()


class Event:
    def __init__(self, enable_timing=False):
        self.passed, self.time = threading.Event(), None
        self.query = self.passed.is_set

    def record(self, stream=None):
        (stream or torch.cpu.current_stream()).launch(self._pass)

    def _pass(self):
        self.time = time.monotonic()
        self.passed.set()

    def elapsed_time(self, later):
        return (later.time - self.time) * 1e3


class _Work(dist.Work):
    def __init__(self, end, outputs):
        super().__init__()
        self._end, self._outputs = end, outputs

    def wait(self, timeout=None):
        torch.cpu.current_stream().wait_event(self._end)
        return True

    def get_future(self):
        autograd.after_backward(self.wait)  # where DDP waits for it
        (future := torch.futures.Future()).set_result(self._outputs)
        return future


class Nccl:
    def __init__(self):
        self.aborted, self.link_is_up = threading.Event(), threading.Event()
        self.link_is_up.set()
        self._streams = {}

    def abort(self):
        self.aborted.set()
        for group in compat.groups().copy():
            compat.break_gloo(group)

    def op_like(self, op):
        names = [each.name for each in op._schema.arguments]

        def queue_it(keys, *args):
            given, current = dict(zip(names, args, strict=False)), torch.cpu.current_stream()
            stream = current
            if given.get("async_op", True):
                key = (
                    c10d.unbox_group(given["process_group"]).group_name,
                    given.get("dst", given.get("src")),
                )
                stream = self._streams[key] = self._streams.get(key) or Stream()
                stream.wait_stream(current)
            stream.launch(lambda: self._run(op, keys, args))
            work = c10d.FINISHED
            if stream is not current:
                work = c10d.box_work(_Work(stream.record_event(), args[0]))
            if op._schema.name == "c10d::barrier":
                c10d.unbox_work(work).wait()
                current.synchronize()
            return (args[0], work) if len(op._schema.returns) == 2 else work

        handle = types.SimpleNamespace(redispatch_boxed=queue_it)
        return types.SimpleNamespace(_handle=handle, _schema=op._schema)

    def _run(self, op, keys, args):
        """NCCL does not notice a peer's death."""
        self.link_is_up.wait()
        with contextlib.suppress(RuntimeError), torch.no_grad():
            result = op._handle.redispatch_boxed(keys, *args)
            return c10d.unbox_work(result[1] if isinstance(result, tuple) else result).wait()
        self.aborted.wait()


def install():
    """It changes the process for good, so call it only on a rank, and ahead of the rank's job."""
    nccl, default, make_kernel = Nccl(), Stream(), c10d._kernel
    take_gloo_for_nccl()
    streams.has_streams = bool
    torch.cpu.Event = Event
    torch.cpu.current_stream = torch.cpu.default_stream = lambda device=None: default
    torch.cpu.synchronize = lambda device=None: default.synchronize()
    c10d._kernel = lambda op, *rest: make_kernel(nccl.op_like(op), *rest)
    teardown._nccl_backends = lambda groups: [nccl] * bool(groups)
    return nccl
