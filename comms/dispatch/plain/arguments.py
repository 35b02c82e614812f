"""Reads the arguments of each of c10d's ops into one form, a `PlainCall`.

Each reader has the parameters of its op. The dispatcher leaves out those that have their defaults.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Tensors = list[Tensor]


@dataclass(slots=True)
class PlainCall:
    kind: str
    boxed_group: Any
    inputs: Tensors
    outputs: Tensors
    asynchronous: bool = True
    timeout: int = -1  # in milliseconds, where it is not the group's
    reduce_op: Any = None
    peer: int | None = None  # a root, or the other end of a send or a receive
    splits: tuple[Sequence[int], Sequence[int]] | None = None  # rows to receive, and to send
    by_rank: bool = False  # Its longer list has a tensor for each rank.
    is_usual: bool = True  # False for a form that only PyTorch carries

    @property
    def example(self) -> Tensor:
        return (self.inputs or self.outputs)[0]


def _flat(lists: list[Tensors]) -> Tensors:
    return [tensor for each in lists for tensor in each]


def allreduce_(
    tensors: Tensors,
    process_group: Any,
    reduce_op: Any,
    sparse_indices: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    call = PlainCall("all_reduce", process_group, tensors, tensors, async_op, timeout, reduce_op)
    call.is_usual = len(tensors) == 1  # Gloo would add several up.
    return call


def allreduce_coalesced_(
    tensors: Tensors, process_group: Any, reduce_op: Any, async_op: bool = True, timeout: int = -1
) -> PlainCall:
    return PlainCall("all_reduce", process_group, tensors, tensors, async_op, timeout, reduce_op)


def reduce_(
    tensors: Tensors,
    process_group: Any,
    reduce_op: Any,
    root_rank: int,
    root_tensor: int,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, tensors, tensors, async_op, timeout, reduce_op, root_rank)
    return PlainCall("reduce", *common, is_usual=len(tensors) == 1)


def broadcast_(
    tensors: Tensors,
    process_group: Any,
    root_rank: int,
    root_tensor: int,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, tensors, tensors, async_op, timeout)
    return PlainCall("broadcast", *common, peer=root_rank, is_usual=len(tensors) == 1)


def allgather_(
    output_tensors: list[Tensors],
    input_tensors: Tensors,
    process_group: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, input_tensors, _flat(output_tensors), async_op, timeout)
    return PlainCall("all_gather", *common, by_rank=True, is_usual=len(input_tensors) == 1)


def _allgather_base_(
    output_tensor: Tensor,
    input_tensor: Tensor,
    process_group: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, [input_tensor], [output_tensor], async_op, timeout)
    return PlainCall("all_gather", *common)


def allgather_coalesced_(
    output_lists: list[Tensors], input_list: Tensors, process_group: Any, async_op: bool = True
) -> PlainCall:
    common = (process_group, input_list, _flat(output_lists), async_op)
    return PlainCall("all_gather", *common, is_usual=False)


def allgather_into_tensor_coalesced_(
    outputs: Tensors, inputs: Tensors, process_group: Any, async_op: bool = True
) -> PlainCall:
    return PlainCall("all_gather", process_group, inputs, outputs, async_op)


def reduce_scatter_(
    output_tensors: Tensors,
    input_tensors: list[Tensors],
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, _flat(input_tensors), output_tensors, async_op, timeout, reduce_op)
    return PlainCall("reduce_scatter", *common, by_rank=True, is_usual=len(output_tensors) == 1)


def _reduce_scatter_base_(
    output_tensor: Tensor,
    input_tensor: Tensor,
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, [input_tensor], [output_tensor], async_op, timeout, reduce_op)
    return PlainCall("reduce_scatter", *common)


def reduce_scatter_tensor_coalesced_(
    outputs: Tensors,
    inputs: Tensors,
    process_group: Any,
    reduce_op: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    return PlainCall("reduce_scatter", process_group, inputs, outputs, async_op, timeout, reduce_op)


def alltoall_(
    output_tensors: Tensors,
    input_tensors: Tensors,
    process_group: Any,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, input_tensors, output_tensors, async_op, timeout)
    return PlainCall("all_to_all", *common, by_rank=True)


def alltoall_base_(
    output: Tensor,
    input: Tensor,
    process_group: Any,
    output_split_sizes: list[int],
    input_split_sizes: list[int],
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, [input], [output], async_op, timeout)
    return PlainCall("all_to_all", *common, splits=(output_split_sizes, input_split_sizes))


def gather_(
    output_tensors: list[Tensors],
    input_tensors: Tensors,
    process_group: Any,
    root_rank: int,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, input_tensors, _flat(output_tensors), async_op, timeout)
    return PlainCall("gather", *common, peer=root_rank, is_usual=len(input_tensors) == 1)


def scatter_(
    output_tensors: Tensors,
    input_tensors: list[Tensors],
    process_group: Any,
    root_rank: int,
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    common = (process_group, _flat(input_tensors), output_tensors, async_op, timeout)
    return PlainCall("scatter", *common, peer=root_rank, is_usual=len(output_tensors) == 1)


def barrier(
    tensor: Tensor,
    process_group: Any,
    device_ids: list[int],
    async_op: bool = True,
    timeout: int = -1,
) -> PlainCall:
    return PlainCall("barrier", process_group, [tensor], [], async_op, timeout)


def monitored_barrier_(
    tensor: Tensor, process_group: Any, device_ids: list[int], timeout: int, wait_all_ranks: bool
) -> PlainCall:
    return PlainCall("monitored_barrier", process_group, [tensor], [], asynchronous=False)


def send(tensors: Tensors, process_group: Any, dst: int, tag: int) -> PlainCall:
    return PlainCall("send", process_group, tensors, [], peer=dst)


def recv_(tensors: Tensors, process_group: Any, src: int, tag: int) -> PlainCall:
    return PlainCall("recv", process_group, [], tensors, peer=src)


def recv_any_source_(tensors: Tensors, process_group: Any, tag: int) -> PlainCall:
    return PlainCall("recv", process_group, [], tensors)


READERS: dict[str, Callable[..., PlainCall]] = {
    read.__name__: read
    for read in (
        *(allreduce_, allreduce_coalesced_, reduce_, broadcast_),
        *(allgather_, _allgather_base_, allgather_coalesced_, allgather_into_tensor_coalesced_),
        *(reduce_scatter_, _reduce_scatter_base_, reduce_scatter_tensor_coalesced_),
        *(alltoall_, alltoall_base_, gather_, scatter_),
        *(barrier, monitored_barrier_, send, recv_, recv_any_source_),
    )
}
