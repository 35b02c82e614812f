"""The program of the agreement tests. It avoids pointwise work, which is slow to compile."""

import torch
import torch.distributed as dist

from tests.helpers import (
    all_reduce,
)


def is_odd():
    return dist.get_rank() == dist.get_world_size() - 1


def inputs():
    return torch.full((4, 4), 1.0), torch.full((4, 4), 100.0)


def two_sums(a, b):
    return all_reduce(a), all_reduce(b)


def are_right(results):
    size = dist.get_world_size()
    return [result.unique().tolist() for result in results] == [[size], [100 * size]]


def broken_in_two(a, b):
    first = all_reduce(a)
    torch._dynamo.graph_break()
    return first, all_reduce(b)
