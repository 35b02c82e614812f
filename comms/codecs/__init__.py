"""Turns floats into rows of bytes and back. No value is ever read on the host.

`formats.py` says what the bytes mean, and `kernels.py` what can be done with them. `cpu.py` and
`gpu.py` do it quickly, around FBGEMM's kernels. `plain.py` is the reference that both must equal.
"""

from comms.codecs.choice import kernels_for
from comms.codecs.formats import (
    AUTO,
    AUTO_CODEC,
    CODECS,
    DTYPES,
    ROW,
    Codec,
    codec_dtypes,
    codec_named,
    rows_for,
)
from comms.codecs.kernels import Kernels

__all__ = [
    "AUTO",
    "AUTO_CODEC",
    "CODECS",
    "DTYPES",
    "ROW",
    "Codec",
    "Kernels",
    "codec_dtypes",
    "codec_named",
    "kernels_for",
    "rows_for",
]
