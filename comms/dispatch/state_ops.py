"""The ops that read and write the state of passes, in a backward graph of data_parallel.

They only talk to the running `GraphCall`. Whoever calls the graph decides which parameter a slot
is, and whether the next values are kept. Both ops copy, since Inductor reuses their buffers.
"""

import functools
import json
from typing import NamedTuple
from urllib.parse import quote, unquote

import torch
from torch import Tensor

from comms.dispatch import conditional, ops


class Declaration(NamedTuple):
    """One state of one slot. The ops hold it as text, so that it survives the cache."""

    slot: int
    name: str  # the pass's name, a dot, and the name that the pass has chosen
    shape: list[int]
    dtype: str
    device: str
    fill: float = 0  # its first value, unless the graph computes one
    scaled: bool = False  # It is proportional to the loss scale.

    def to_text(self) -> str:
        """It has no quotation marks, which `cpp_wrapper` would put into C++ unescaped."""
        details = [self.slot, self.shape, self.fill, self.scaled]
        return f"{quote(self.name)} {self.dtype} {self.device} {json.dumps(details)}"

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=getattr(torch, self.dtype), device=self.device)


@functools.lru_cache(1 << 14)
def declared(text: str) -> Declaration:
    name, dtype, device, details = text.split(" ", 3)
    slot, shape, fill, scaled = json.loads(details)
    return Declaration(slot, unquote(name), shape, dtype, device, fill, scaled)


def _read(gradient: Tensor, initial: Tensor | None, text: str) -> Tensor:
    call, declaration = conditional.current(), declared(text)
    if read := call.states.get(text):
        return read()
    value = declaration.empty()
    value = value.fill_(declaration.fill) if initial is None else value.copy_(initial)
    if text not in call.next_states:  # It lasts, even if the pass gives no next value.
        _write(value, text)
    return value


def _write(value: Tensor, text: str) -> None:
    call, declaration = conditional.current(), declared(text)
    if declaration.slot in call.selection.labels:
        call.next_states[text] = declaration.empty().copy_(value)


# A replayed CUDA graph runs no Python, and would give one block the state of another.
_UNRECORDED = torch.Tag.cudagraph_unsafe

# Passes may move work across a read, so it is not among the `comms` ops, which are fences. It takes
# the gradient only so that a collective of the state runs when those of the gradient do.
_library = torch.library.Library("comms_state", "DEF")
_library.define("read(Tensor gradient, Tensor? initial, str state) -> Tensor", tags=(_UNRECORDED,))
_library.impl("read", _read, "CompositeExplicitAutograd")
torch.library.register_fake("comms_state::read", lambda *a: declared(a[2]).empty(), lib=_library)
READ = torch.ops.comms_state.read.default
WRITE = ops.define("set_state(Tensor value, str state) -> ()", _write, lambda *_: None, _UNRECORDED)
# Holds what `ctx.warm_up` was given while the passes run, and is then erased.
WARM_UP = ops.define(
    "warm_up(Tensor gradient, int slot, str name, int steps) -> ()",
    lambda *_: None,
    lambda *_: None,
)
