"""Says when `chunk` and `sequence_parallel` would help a collective that nothing overlaps."""

from collections.abc import Collection

_LEAST_BYTES = 1 << 20  # the default of chunk's min_kb
_CHUNK = " Add chunk to the pipeline, which hides it behind the matmuls next to it."
_SEQUENCE_PARALLEL = " If a norm follows it, sequence_parallel saves memory there too."


def advice(kind: object, op: object, names: object, nbytes: float, passes: Collection[str]) -> str:
    """A collective with `names` carries weights or their gradients, which neither pass cuts."""
    if names or kind in ("broadcast", "permute") or nbytes < _LEAST_BYTES or "chunk" in passes:
        return ""
    is_sum = (kind, op) == ("all_reduce", "sum")
    return _CHUNK + _SEQUENCE_PARALLEL * (is_sum and "sequence_parallel" not in passes)
