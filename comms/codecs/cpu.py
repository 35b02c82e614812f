"""The codecs on a CPU: one call into `native/rows.cpp` for a whole bucket."""

from collections.abc import Sequence

from torch import Tensor

from comms import compat, native
from comms.codecs import buffers, clock
from comms.codecs.formats import DTYPES, Codec
from comms.codecs.kernels import Kernels


class CpuKernels(Kernels):
    def __init__(self, codec: Codec) -> None:
        """Raises OSError where the C++ cannot be built."""
        super().__init__(codec)
        self._native = native.load("rows", links_torch=True)

    def _encode(self, tensors: Sequence[Tensor], factor: float, parts: int, count: int) -> Tensor:
        encoded, dtype = self.new_rows(count, tensors[0]), DTYPES.index(tensors[0].dtype)
        self._call("encode", list(tensors), dtype, parts, [encoded], factor)
        return encoded

    def recode(self, terms: Sequence[Tensor], spare: Tensor) -> Tensor:
        self._call("recode", list(terms), [spare])
        return spare

    def decode_into(
        self, outputs: Sequence[Tensor], terms: Sequence[Tensor], parts: int = 1
    ) -> None:
        dtype = DTYPES.index(outputs[0].dtype)
        self._call("decode", list(outputs), dtype, parts, list(terms))

    def new_rows(self, count: int, like: Tensor) -> Tensor:
        return buffers.take(count, self.codec.row_bytes)

    def _call(self, name: str, *arguments: object) -> None:
        """FBGEMM's ops get scratch memory, which a mode must not keep.

        Some also write to an argument without declaring it, which torch.compile's own mode refuses.
        """
        with compat.without_dispatch_modes(), clock.running():
            getattr(self._native, name)(self.codec.bits, *arguments)
