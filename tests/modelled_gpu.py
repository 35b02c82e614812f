"""Has a rank with CPU tensors take the branches for a GPU, on the model in `stream_model.py`."""

import functools

import torch
from torch._inductor.async_compile import AsyncCompile
from torch.overrides import enable_reentrant_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from comms import compat
from comms.codecs import choice
from comms.codecs.plain import PlainKernels
from comms.compat import autograd
from comms.dispatch import streams
from comms.dispatch.links import Links
from comms.dispatch.plain.kernel import GroupWatcher
from comms.dispatch.worker import Worker
from comms.training import ddp
from comms.transport.backend import Backend
from disthooks.parallel.replicated import gradients
from tests.ranks.test_nccl_path import take_gloo_for_nccl
from tests.stream_model import Gloo, Gpu, Nccl


def install(backend):
    """`backend` is "nccl" or "gloo". It changes the process for good, so call it only on a rank."""
    gpu = Gpu()
    _replace_streams(gpu)
    _take_gpu_branches()
    _replace_backends(gpu, backend)
    choice._choose = lambda codec, *_: _Kernels(gpu, codec)
    _watch_inductor(gpu)
    _watch_the_worker(gpu)
    _watch_the_kernel(gpu)
    ddp.Future = functools.partial(_future, gpu)
    return gpu


def _replace_streams(gpu):
    for name in ("Stream", "Event", "stream", "current_stream", "synchronize"):
        setattr(torch.cpu, name, getattr(gpu, name))
    torch.cpu.default_stream = lambda: gpu.default_stream
    torch.Tensor.record_stream = lambda tensor, stream: gpu.record_stream(tensor, stream)
    resize = torch.UntypedStorage.resize_

    def free_and_allocate(storage, nbytes):
        """FSDP2 frees and allocates its gathered weights in this way."""
        gpu.free(storage._cdata)
        if nbytes:
            gpu.allocate(storage)
        return resize(storage, nbytes)

    torch.UntypedStorage.resize_ = free_and_allocate


def _take_gpu_branches():
    torch.Tensor.is_cpu = property(lambda tensor: False)
    streams.has_streams = bool
    Links.compares_tags = property(lambda links: False, lambda links, value: None)
    gradients._scales_freely = lambda spec: bool(spec.codec)


def _replace_backends(gpu, backend):
    if backend == "nccl":
        take_gloo_for_nccl()
        compat.is_nccl = lambda group, device: device == "cpu"  # Shards are to stay on the CPU.
    kind, made, initialize = {"nccl": Nccl, "gloo": Gloo}[backend], {}, Backend.__init__

    def with_the_model(self, real, *args, **kwargs):
        if not isinstance(real, kind):
            real = made[id(real)] = made.get(id(real)) or kind(gpu, real)
        initialize(self, real, *args, **kwargs)

    Backend.__init__ = with_the_model


class _Kernels(PlainKernels):
    """Shows the model each call as one kernel. A GPU's are a few, all on the current stream."""

    def __init__(self, gpu, codec):
        super().__init__(codec)
        self._gpu = gpu

    def encode(self, tiling, tensors, factor=1.0, parts=1):
        with _disable_current_modes():
            packet = super().encode(tiling, tensors, factor, parts)
        self._gpu.allocate(packet.untyped_storage())
        self._gpu.launch(tensors, [packet])
        return packet

    def recode(self, tiling, span, terms, total):
        self._gpu.allocate(torch.UntypedStorage(1))  # for its temporaries
        self._gpu.launch(terms, [total])
        with _disable_current_modes():
            super().recode(tiling, span, terms, total)

    def decode_into(self, tiling, outputs, terms, parts=1):
        self._gpu.allocate(torch.UntypedStorage(1))  # for its temporaries
        self._gpu.launch(terms, outputs)
        with _disable_current_modes():
            super().decode_into(tiling, outputs, terms, parts)


def _watch_inductor(gpu):
    """Its generated code allocates and runs kernels without the dispatcher."""
    torch._C._dynamo.guards._empty_strided_cpu = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype
    )
    build = AsyncCompile.cpp_pybinding

    def watched(compiler, types, source):
        built = build(compiler, types, source)
        kernel = built.result() if hasattr(built, "result") else built

        def launch(*args):
            pointers = [pair for pair in zip(types, args, strict=True) if "*" in pair[0]]
            written = [tensor for kind, tensor in pointers if not kind.startswith("const")]
            gpu.launch([tensor for _, tensor in pointers], written)
            return kernel(*args)

        return launch

    AsyncCompile.cpp_pybinding = watched


def _watch_the_worker(gpu):
    take = Worker._take

    def watched(worker, handed):
        with gpu.watching():
            return take(worker, handed)

    Worker._take = watched


def _watch_the_kernel(gpu):
    """A mode is off inside an op, so it would not see how we carry an encoded buffer."""
    run = GroupWatcher.run_named

    def watched(watcher, call, stock, buffer):
        if not buffer.shares(*call.outputs, *call.inputs)[0].codec:
            return run(watcher, call, stock, buffer)
        gpu.carried += 1
        with gpu.watching(), enable_reentrant_dispatch():
            return run(watcher, call, stock, buffer)

    GroupWatcher.run_named = watched


def _future(gpu, devices):
    """On a GPU, a future records an event with its result. DDP waits for it when backward ends."""
    assert devices, "without its device, a future orders no stream"

    class Future(torch.futures.Future):
        def set_result(self, buffer):
            event = gpu.current_stream().record_event()
            if autograd.is_in_backward_node():
                autograd.after_backward(event.wait)
            else:  # The pass is ending, and DDP's callback is the next.
                event.wait(gpu.streams[0])
            super().set_result(buffer)

    return Future()
