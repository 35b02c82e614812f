"""Reads the arguments of any of c10d's ops into one form, a `PlainCall`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from comms.compat import c10d

Tensors = list[Tensor]
# By op: its kind of collective, and what its lists of tensors hold. `single` has one tensor on each
# side, `by rank` has one for each rank on a side, and `coalesced` has several collectives.
OPS = {
    "allreduce_": ("all_reduce", "single"),
    "allreduce_coalesced_": ("all_reduce", "coalesced"),
    "reduce_": ("reduce", "single"),
    "broadcast_": ("broadcast", "single"),
    "allgather_": ("all_gather", "by rank"),
    "_allgather_base_": ("all_gather", "single"),
    "allgather_coalesced_": ("all_gather", "by rank"),
    "allgather_into_tensor_coalesced_": ("all_gather", "coalesced"),
    "reduce_scatter_": ("reduce_scatter", "by rank"),
    "_reduce_scatter_base_": ("reduce_scatter", "single"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "coalesced"),
    "alltoall_": ("all_to_all", "by rank"),
    "alltoall_base_": ("all_to_all", "single"),
    "gather_": ("gather", "by rank"),
    "gather_into_tensor_": ("gather", "single"),
    "scatter_": ("scatter", "by rank"),
    "barrier": ("barrier", "single"),
    "monitored_barrier_": ("monitored_barrier", "single"),
    "send": ("send", "single"),
    "recv_": ("recv", "single"),
    "recv_any_source_": ("recv", "single"),
}


@dataclass(slots=True)
class PlainCall:
    kind: str
    lists: str  # as in `OPS`
    boxed_group: Any
    inputs: Tensors
    outputs: Tensors  # the same list, where the op has only one
    asynchronous: bool
    timeout: int  # in milliseconds, or -1 for the group's
    reduce_op: Any
    peer: int | None  # a root, or the other end of a send or a receive
    received: Sequence[int] | None  # the rows from each rank, where one tensor holds them all
    sent: Sequence[int] | None
    tag: Any  # of a send or a receive

    @property
    def example(self) -> Tensor:
        return (self.inputs or self.outputs)[0]

    def op_name(self) -> str:
        """Empty where it reduces nothing. Reading the op takes microseconds, so it is no field."""
        return "" if self.reduce_op is None else c10d.reduce_op_name(self.reduce_op)


def reader(op: str, defaults: dict[str, Any]) -> Callable[[tuple[Any, ...]], PlainCall]:
    """`defaults` has each of the op's parameters. A call lacks the last ones if it keeps those."""
    (kind, lists), names = OPS[op], list(defaults)
    # A parameter that the op lacks is read from the end: `async_op` at -3, `timeout` at -2, and
    # None for any other.
    tail = (*defaults.values(), kind != "monitored_barrier", -1, None)

    def place(*choices: str, otherwise: int = -1) -> int:
        return next((names.index(each) for each in choices if each in names), otherwise)

    group, reduce_op = names.index("process_group"), place("reduce_op")
    asynchronous, timeout = place("async_op", otherwise=-3), place("timeout", otherwise=-2)
    peer, tag = place("root_rank", "dst", "src"), place("tag")
    received, sent = place("output_split_sizes"), place("input_split_sizes")

    def read(given: tuple[Any, ...]) -> PlainCall:
        args, outputs = given + tail[len(given) :], _tensors_in(given[0])
        inputs = outputs if group == 1 else _tensors_in(given[1])
        options = args[asynchronous], args[timeout], args[reduce_op], args[peer]
        rest = args[received], args[sent], args[tag]
        return PlainCall(kind, lists, args[group], inputs, outputs, *options, *rest)

    return read


def _tensors_in(argument: Any) -> Tensors:
    if type(argument) is not list:
        return [argument]
    if argument and type(argument[0]) is list:
        return [tensor for each in argument for tensor in each]
    return argument
