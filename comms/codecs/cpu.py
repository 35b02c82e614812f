"""The codecs on a CPU: one call into `native/tiles.cpp` for a whole bucket."""

from collections.abc import Sequence

from torch import Tensor

from comms import compat, fbgemm, native
from comms.codecs import buffers, clock
from comms.codecs.formats import DTYPES, Codec
from comms.codecs.kernels import Kernels, part_strides
from comms.codecs.tiling import Span, Tiling

_NO_KERNEL = fbgemm.CpuKernel("comms::bf16", 0)


class CpuKernels(Kernels):
    def __init__(self, codec: Codec) -> None:
        """Raises OSError where the C++ cannot be built, or FBGEMM lacks a function."""
        super().__init__(codec)
        self._native = native.load("tiles")
        kernels = fbgemm.cpu_kernels(codec.bits) if codec.quantizes else (_NO_KERNEL, _NO_KERNEL)
        self._encoder, self._decoder = kernels
        self._format = (codec.bits, self._encoder.address, self._decoder.address)

    def encode(
        self, tiling: Tiling, tensors: Sequence[Tensor], factor: float = 1.0, parts: int = 1
    ) -> Tensor:
        packet, values = self.new_packet(parts * tiling.nbytes, tensors[0]), _values(tensors, parts)
        self._call(self._encoder, "encode", tiling, values, [packet], factor)
        return packet

    def recode(self, tiling: Tiling, span: Span, terms: Sequence[Tensor], total: Tensor) -> None:
        tiles = (span.tiles.start, span.tiles.stop)
        self._call(self._encoder, "recode", tiling, tiles, list(terms), [total])

    def decode_into(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        self._call(self._decoder, "decode", tiling, _values(outputs, parts), list(terms), False)

    def add_to(
        self, tiling: Tiling, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        self._call(self._decoder, "decode", tiling, _values(outputs, parts), list(terms), True)

    def new_packet(self, nbytes: int, like: Tensor) -> Tensor:
        return buffers.take(nbytes)

    def _call(self, kernel: fbgemm.CpuKernel, name: str, tiling: Tiling, *rest: object) -> None:
        """Calls a native function. PyTorch's profiler shows it under the name of `kernel`."""
        with compat.profiled(kernel.name), clock.running():
            getattr(self._native, name)(self._format, tiling.matrices, *rest)


def _values(tensors: Sequence[Tensor], parts: int) -> tuple[object, ...]:
    return list(tensors), DTYPES.index(tensors[0].dtype), parts, part_strides(tensors, parts)
