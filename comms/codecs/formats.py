"""The rows that travel. Each holds 256 values of one tensor, padded with zeros.

    int8   256 codes | fp32 scale | fp32 bias                    FBGEMM's fused 8-bit row
    int4   256 codes | fp32 step | fp16 scale (1) | fp16 bias    FBGEMM's N-bit row, of 264 columns
    bf16   256 values

Left alone, FBGEMM's encoders lose tiny rows to an added 1e-8 or to an fp16 scale, turn NaN into the
row's minimum, and turn zeros into noise. So each row is first divided by a step of its own, and the
two ends of the code range are planted in it. FBGEMM then always picks a scale of one, which keeps
zero exact. Afterwards the row is finished: the step is written in, and what was planted is undone.
A row with a NaN or an infinity gets NaN for its step, and so decodes as NaN.

An int4 row has 8 spare columns to plant in, whose codes the step then replaces. An int8 row has
none, so it lends its first two.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from comms import fbgemm

ROW = 256  # a multiple of 8, so that FBGEMM lays rows out alike on CPU and CUDA
DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def rows_for(numel: int) -> int:
    return -(-numel // ROW)


@dataclass(frozen=True, eq=False)
class Codec:
    """A way to send floats in fewer bytes: its name, and the layout of one encoded row.

    It holds no code that encodes. `kernels_for` gives that, for a codec and a device.
    """

    name: str
    bits: int  # for each value

    @property
    def quantizes(self) -> bool:
        """Whether a value becomes a code, which counts steps from `-levels` to `levels - 1`."""
        return self.bits < 16

    @property
    def levels(self) -> int:
        return 1 << (self.bits - 1)

    @functools.cached_property
    def row_bytes(self) -> int:
        return ROW * self.bits // 8 + 8 * self.quantizes

    def encoded_bytes(self, numels: Sequence[int]) -> int:
        return sum(map(rows_for, numels)) * self.row_bytes

    def shrinks(self, dtype: torch.dtype) -> bool:
        return dtype in DTYPES and self.row_bytes < ROW * dtype.itemsize

    def require(self) -> None:
        """Raises ImportError, with the install command, if the kernels are not there."""
        if self.quantizes:
            fbgemm.kernels()


CODECS = {codec.name: codec for codec in (Codec("int8", 8), Codec("int4", 4), Codec("bf16", 16))}
AUTO, AUTO_CODEC = "auto", CODECS["int8"]  # It is used only where the link makes it pay.


def codec_named(name: str) -> Codec:
    if name == AUTO:
        return AUTO_CODEC
    if name not in CODECS:
        raise ValueError(f"there is no codec {name!r}; choose from {', '.join(CODECS)}, {AUTO}")
    return CODECS[name]


def codec_dtypes(name: str) -> tuple[torch.dtype, ...]:
    """The dtypes that the codec sends in fewer bytes.

    Raises ValueError if there is no such codec, and ImportError if its kernels are not installed.
    """
    codec = codec_named(name)
    codec.require()
    return tuple(filter(codec.shrinks, DTYPES))
