"""What the ranks compare of a plain call, and how its tensors reach a transport and come back.

A collective that only moves values is carried and compared as bytes, as Gloo would have it.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from comms import compat
from comms.dispatch.plain.arguments import PlainCall, Tensors
from comms.shapes import as_bytes, row_numel

_ANY_NUMBER = ("sum", "min", "max", "product")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64)
_REDUCIBLE = {
    *itertools.product(_FLOATS, (*_ANY_NUMBER, "avg")),
    *itertools.product(_INTEGERS, (*_ANY_NUMBER, "band", "bor", "bxor")),
    *itertools.product((torch.complex64, torch.complex128), ("sum", "avg")),
}


def nbytes_of(tensors: Tensors) -> int:
    return sum(each.numel() * each.itemsize for each in tensors)  # A sparse one has no `nbytes`.


def sizes_to_compare(call: PlainCall, ranks: int) -> tuple[int, ...]:
    if call.reduce_op is not None:
        return (sum(each.numel() for each in call.inputs),)
    if call.kind == "all_to_all":
        if call.received is None or call.sent is None:
            return (1, *(nbytes_of([each]) for each in (*call.outputs, *call.inputs)))
        pairs = zip((*call.outputs, *call.inputs), (call.received, call.sent), strict=True)
        return (1, *(length for pair in pairs for length in _lengths(*pair, ranks)))
    if call.kind == "all_gather":  # On NCCL, the ranks' inputs may differ in length.
        return (nbytes_of(call.outputs) // ranks,)
    if call.kind == "barrier":
        return (0,)
    return (nbytes_of(call.outputs if call.kind == "scatter" else call.inputs),)


def parts_to_compare(call: PlainCall) -> tuple[int, ...]:
    if call.lists != "coalesced" or len(call.inputs) == 1:
        return ()
    return tuple(x.numel() * (x.itemsize if call.reduce_op is None else 1) for x in call.inputs)


def _lengths(tensor: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    rows = rows or [len(tensor) // ranks if tensor.dim() else 0] * ranks
    return [count * row_numel(tensor) * tensor.itemsize for count in rows]


def can_carry(call: PlainCall, op: str, sizes: Sequence[int], rank: int, ranks: int) -> bool:
    """False for bad arguments too, on which PyTorch then raises its own error."""
    inputs, outputs, kind, dtype = call.inputs, call.outputs, call.kind, call.example.dtype
    if not 0 <= (call.peer or 0) < ranks or (call.lists == "single" and len(inputs) > 1):
        return False
    for each in inputs if inputs is outputs else (*inputs, *outputs):
        if each.layout != torch.strided or each.is_quantized or not each.is_cpu:
            return False
        if each.dtype != dtype:
            return False
    if op and (dtype, op) not in _REDUCIBLE:
        return False
    if kind == "all_to_all":
        received, sent = sizes[1 : 1 + ranks], sizes[1 + ranks :]
        are_whole = (sum(received), sum(sent)) == (nbytes_of(outputs), nbytes_of(inputs))
        return len(sent) == ranks and are_whole and min(sizes) >= 0
    if kind not in ("all_gather", "gather", "reduce_scatter", "scatter"):
        return True
    parts, wholes = (inputs, outputs) if kind.endswith("gather") else (outputs, inputs)
    held = ranks if call.peer in (None, rank) else 0  # Where there is a root, only it has a whole.
    if call.lists == "by rank":
        if len(parts) != 1:
            return False
        expected = [parts[0].nbytes] * held
    else:
        expected = [each.nbytes * held for each in parts]
    return [each.nbytes for each in wholes] == expected


class FlatTensors:
    """A call's tensors as a transport takes them: contiguous, flat, and hidden from autograd."""

    def __init__(self, call: PlainCall, sizes: Sequence[int], rank: int, ranks: int) -> None:
        kind, root = call.kind, call.peer
        flatten = as_bytes if call.reduce_op is None else _flat
        # Gloo's writes count in no tensor's version, and those to `.data` do not either.
        self._outputs = [each.data for each in call.outputs]
        self._dense = [each.contiguous() for each in self._outputs]
        self._flat = [flatten(each) for each in self._dense]
        self.inputs = self._flat
        if call.inputs is not call.outputs:
            self.inputs = [flatten(each.data.contiguous()) for each in call.inputs]
        self.splits: Sequence[int] = ()
        if kind == "barrier" or (kind == "reduce" and root != rank):  # Nothing comes back.
            self._outputs = self._dense = self._flat = []
            zero = torch.zeros(1, dtype=torch.int32, device="cpu")
            self.inputs = [zero if kind == "barrier" else self.inputs[0].clone()]
        elif kind == "broadcast":
            self.splits = [root or 0]
        elif kind == "all_to_all":
            self.splits = sizes[1:]
        elif kind in ("gather", "scatter"):
            with_root = [sizes[0] * (each == root) for each in range(ranks)]
            with_all = [sizes[0] * (rank == root)] * ranks
            self.splits = with_all + with_root if kind == "gather" else with_root + with_all
        if call.lists == "by rank" and len(self.inputs) != 1:
            self.inputs = [torch.cat(self.inputs) if self.inputs else self._flat[0][:0]]
        self.into = self._flat if len(self._flat) == 1 else []
        if self.into and kind in ("all_to_all", "scatter") and _overlap(*self.into, *self.inputs):
            self.inputs = [self.inputs[0].clone()]

    def deliver(self, results: Tensors) -> Tensors:
        if self._flat:
            if len(results) != len(self._flat):
                results = list(results[0].split([len(each) for each in self._flat]))
            compat.copy_each(self._flat, results)
        for output, dense in zip(self._outputs, self._dense, strict=True):
            if dense is not output:
                output.copy_(dense)
        return []


def _flat(tensor: Tensor) -> Tensor:
    """Gloo reduces bools as bytes, and complex values as pairs of floats."""
    if tensor.dtype is torch.bool:
        return as_bytes(tensor)
    if tensor.is_complex():
        return as_bytes(tensor).view(tensor.dtype.to_real())
    return tensor.view(-1)


def _overlap(first: Tensor, second: Tensor) -> bool:
    start = max(first.data_ptr(), second.data_ptr())
    return start < min(first.data_ptr() + first.nbytes, second.data_ptr() + second.nbytes)
