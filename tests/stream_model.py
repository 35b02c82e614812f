"""A model of a GPU's streams, events and caching allocator, and of the backends that use them.

Values are computed at once, on the CPU. The model tracks only what a GPU would guarantee about the
order of the work, and assumes that the host is always far ahead of it. Its rules are PyTorch's:

- Work on one stream runs in order. Only a wait for an event or a stream orders two streams.
- Memory belongs to the stream that was current when it was allocated. Once it is freed, that
  stream's next allocation can take it, whatever other streams are doing. After `record_stream`, it
  is first kept until the recorded stream has done all that was queued when it was freed.
- NCCL runs a collective on its communicator's stream, behind the current one. It holds the input
  until the first `wait`, which orders only the stream that is current then.
- Gloo runs each collective on a stream of its own, and calls `record_stream` on the tensors.

The sources are `CUDACachingAllocator.cpp`, `ProcessGroupNCCL.cpp` and `ProcessGroupGloo.cpp`.
"""

import contextlib
import os
import sys
import threading
import weakref

import torch
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

RACE, USE_AFTER_FREE = "race", "use after free"
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NAMED_MODULES = ("comms.", "tests.ranks.", "torch.distributed.fsdp.")
_OPS_IN_PYTHON = ("comms", "fsdp")  # The model follows the ops that these call.


def _later_of(first, second):
    """A clock says how many kernels of each stream are known to be done. It is never changed."""
    return {**first, **{s: count for s, count in second.items() if count > first.get(s, 0)}}


def _calling_line():
    frame = sys._getframe(1)
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith(_NAMED_MODULES):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _tensors_in(values):
    for each in values:
        if isinstance(each, list | tuple):
            yield from _tensors_in(each)
        elif isinstance(each, torch.Tensor) and not each.is_meta:
            yield each


def _byte_range(tensor):
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.storage_offset()
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize


class Stream:
    def __init__(self, gpu, name, priority=0):
        self.gpu, self.name, self.priority = gpu, name, priority
        self.clock = {}
        self.freed = []  # the blocks that its next allocation can take
        gpu.streams.append(self)

    def follow(self, clock):
        with self.gpu.lock:
            self.clock = _later_of(self.clock, clock)

    def behind(self, other):
        """How many of the other stream's kernels this one has not waited for."""
        return other.clock.get(other, 0) - self.clock.get(other, 0)

    def wait_stream(self, other):
        self.follow(other.clock)

    def wait_event(self, event):
        self.follow(event.clock)

    def record_event(self, event=None):
        (event := event or Event(self.gpu)).record(self)
        return event

    def synchronize(self):
        self.record_event().synchronize()


class Event:
    def __init__(self, gpu):
        self.gpu, self.clock = gpu, {}

    def record(self, stream=None):
        self.clock = (stream or self.gpu.current_stream()).clock

    def wait(self, stream=None):
        (stream or self.gpu.current_stream()).follow(self.clock)

    def query(self):
        return False

    def synchronize(self):
        for stream in self.gpu.streams:
            stream.follow(self.clock)


class _Block:
    """One allocation."""

    def __init__(self, stream, watch):
        self.stream, self.watch, self.line = stream, watch, _calling_line()
        self.uses = {}  # for each stream, byte range and direction: the last kernel and its line
        self.recorded = set()


class Gpu:
    """Has the stream functions of `torch.cuda`. `watching` shows it the ops of a thread."""

    def __init__(self):
        self.lock, self.streams = threading.RLock(), []
        self.carried = 0  # c10d ops that our kernel has carried, as ops that the model has seen
        self.default_stream = Stream(self, "the default stream")
        self._blocks, self._findings, self._thread = {}, set(), threading.local()

    def Stream(self, device=None, priority=0):
        return Stream(self, f"the stream from {_calling_line()}", priority)

    def Event(self, enable_timing=False):
        return Event(self)

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def synchronize(self, device=None):
        for stream in self.streams:
            self.default_stream.wait_stream(stream)
        self.default_stream.synchronize()

    def watching(self):
        return _Watcher(self)

    def record_stream(self, tensor, stream):
        self._block(tensor.untyped_storage()).recorded.add(stream)

    def owner_of(self, tensor):
        return self._block(tensor.untyped_storage()).stream

    def allocate_on_every_stream(self):
        for stream in self.streams:
            self._reuse(stream)

    def take_findings(self):
        """All since the last call, as pairs of a kind and a description. It ends all work."""
        self._reuse(self.default_stream)  # Every program allocates there again.
        self.synchronize()
        found, self._findings = sorted(self._findings), set()
        return found

    def launch(self, reads, writes, stream=None):
        stream, line = stream or self.current_stream(), _calling_line()
        with self.lock:
            number = stream.clock.get(stream, 0) + 1
            stream.clock = {**stream.clock, stream: number}
            for tensors, writing in ((reads, False), (writes, True)):
                for tensor in filter(torch.Tensor.numel, tensors):
                    uses = self._block(tensor.untyped_storage()).uses
                    use = (stream, *_byte_range(tensor), writing)
                    self._look_for_races(uses, *use, line)
                    uses[use] = (number, line)

    def _look_for_races(self, uses, stream, start, stop, writing, line):
        for (other, its_start, its_stop, wrote), (number, its_line) in uses.items():
            conflict = (writing or wrote) and its_start < stop and start < its_stop
            if conflict and stream.clock.get(other, 0) < number:
                text = f"{line} on {stream.name} does not wait for {its_line} on {other.name}"
                self._findings.add((RACE, text))

    def allocate(self, storage):
        self._reuse(self.current_stream())
        self._block(storage)

    def free(self, key):
        if block := self._blocks.pop(key, None):
            awaited = {}
            for stream in block.recorded:
                awaited = _later_of(awaited, stream.clock)
            block.stream.freed.append((block, awaited))

    def _block(self, storage):
        key = storage._cdata
        if key not in self._blocks:
            watch = weakref.ref(storage, lambda _: self.free(key))
            self._blocks[key] = _Block(self.current_stream(), watch)
        return self._blocks[key]

    def _reuse(self, stream):
        with self.lock:
            while stream.freed:
                block, awaited = stream.freed.pop()
                for (user, *_), (number, line) in block.uses.items():
                    if max(stream.clock.get(user, 0), awaited.get(user, 0)) < number:
                        text = (
                            f"{stream.name} can reuse the memory from {block.line} "
                            f"ahead of {line} on {user.name}"
                        )
                        self._findings.add((USE_AFTER_FREE, text))


class _Watcher(TorchDispatchMode):
    """Takes each op for one kernel on the current stream, which is true of blocking collectives."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Otherwise Dynamo would leave every function uncompiled.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode():  # DTensor finds the shapes of results in this way.
            return op(*args, **kwargs)
        if any(each not in _PLAIN for each in types):
            return NotImplemented  # A subclass calls the op again, on its plain tensors.
        if op.namespace in _OPS_IN_PYTHON:
            with self, enable_reentrant_dispatch():
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        before, result = self._gpu.carried, op(*args, **kwargs)
        if op.is_view or self._gpu.carried != before:
            return result
        given = list(_tensors_in([*args, *kwargs.values()]))
        known = {each.untyped_storage()._cdata for each in given}
        new = [x for x in _tensors_in([result]) if x.untyped_storage()._cdata not in known]
        for each in new:
            self._gpu.allocate(each.untyped_storage())
        name = op.__name__.partition(".")[0]
        if "empty" not in name:
            takes_only_shapes = name.startswith("new_") or name.endswith("_like")
            written = [*_written_by(op, args, kwargs), *new]
            self._gpu.launch([] if takes_only_shapes else given, written)
        return result


def _written_by(op, args, kwargs):
    if op.namespace == "c10d":  # Their schemas do not say so.
        return _tensors_in(args[:1])
    return _tensors_in(
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    )


class _Work:
    def __init__(self, end, output, value):
        self._end, self._output, self._value = end, output, value

    def is_completed(self):
        return True

    def wait(self, timeout=None):
        self._end.wait()
        self._value = None
        return True


class _Communicator:
    """Stands in for a backend. The real one moves copies, so that it holds no tensor of ours."""

    def __init__(self, gpu, real):
        self.gpu, self._real = gpu, real

    def __getattr__(self, name):
        if name not in ("rank", "size", "abort", "shutdown"):
            raise AttributeError(f"the model of a backend has no {name}")
        return getattr(self._real, name)

    def allreduce(self, tensors, options):
        (both,) = tensors
        return self._run(both, both, lambda output, _: self._real.allreduce([output], options))

    def broadcast(self, tensors, options):
        (both,) = tensors
        return self._run(both, both, lambda output, _: self._real.broadcast([output], options))

    def alltoall_base(self, output, value, *rest):
        assert not _overlap(output, value), "an all-to-all cannot work in place"
        return self._run(output, value, lambda *pair: self._real.alltoall_base(*pair, *rest))

    def _allgather_base(self, output, value, options):
        self._require_apart_or_in_place(output, value)
        return self._run(output, value, lambda *pair: self._real._allgather_base(*pair, options))

    def _reduce_scatter_base(self, output, value, options):
        self._require_apart_or_in_place(value, output)
        scatter = self._real._reduce_scatter_base
        return self._run(output, value, lambda *pair: scatter(*pair, options))

    def _require_apart_or_in_place(self, whole, part):
        own_cut = whole.data_ptr() + self.rank() * part.nbytes
        assert not _overlap(whole, part) or part.data_ptr() == own_cut, "the buffers overlap"

    def _run(self, output, value, collective):
        assert output.is_contiguous() and value.is_contiguous()
        stream = self._stream_for(output, value)
        stream.wait_stream(self.gpu.current_stream())
        self.gpu.launch([value], [output], stream)
        with _disable_current_modes():
            collective(result := output.clone(), value.clone()).wait()
            output.data.copy_(result)
        return _Work(stream.record_event(), output, value)


def _overlap(first, second):
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)


class Nccl(_Communicator):
    def __init__(self, gpu, real):
        super().__init__(gpu, real)
        self.stream = Stream(gpu, "NCCL's stream")
        # For each collective, how many earlier ones its caller's stream had not waited for.
        self.backlogs = []

    def _stream_for(self, output, value):
        self.backlogs.append(self.gpu.current_stream().behind(self.stream))
        return self.stream


class Gloo(_Communicator):
    def _stream_for(self, output, value):
        stream = Stream(self.gpu, "a stream of Gloo's")
        self.gpu.record_stream(output, stream)
        self.gpu.record_stream(value, stream)
        return stream
