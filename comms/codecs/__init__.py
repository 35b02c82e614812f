"""Turns floats into packets of bytes and back. No value is ever read on the host.

`formats.py` says what the bytes of a tile mean, `tiling.py` where the tiles are, and `kernels.py`
what can be done with them. `cpu.py` and `gpu.py` do it quickly, around FBGEMM's kernels. `plain.py`
is the reference that both must equal.
"""

# ruff: noqa: F401
from comms.codecs.choice import kernels_for
from comms.codecs.collectives import depends_on_shapes, payload_bytes, widths_to_agree_on
from comms.codecs.formats import (
    AUTO,
    AUTO_CODEC,
    CODECS,
    DTYPES,
    Codec,
    codec_dtypes,
    codec_named,
)
from comms.codecs.kernels import Kernels
from comms.codecs.tiling import Tiling, tiling_of
