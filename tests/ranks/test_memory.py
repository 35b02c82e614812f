"""Buffers that a graph hands to a collective do not outlive their use."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import disthooks
from comms.dispatch.bound import BoundSpec
from tests.helpers import all_reduce, on_ranks


def chain(x):
    for _ in range(8):
        x = all_reduce(x @ x)
    return x


def most_inputs_alive(program, passes):
    start, seen, alive = BoundSpec.start, [], []

    def counting(bound, inputs, splits):
        assert bound.spec.donated
        alive.append(len({ref.cdata for ref in seen if not ref.expired()}))
        seen.extend(StorageWeakRef(value.untyped_storage()) for value in inputs)
        return start(bound, inputs, splits)

    BoundSpec.start = counting
    x = torch.eye(16)
    torch.testing.assert_close(disthooks.HookRegistry(passes).compile(program)(x), program(x))
    assert len(alive) >= 4
    return max(alive)


def buckets(x):
    return [all_reduce(x[:rows] @ x) for rows in range(16, 4, -1)]


@pytest.mark.parametrize(
    ("program", "passes", "most"),
    [(chain, "default", 2), (buckets, "bucket:max_mb=0.002,overlap", 0)],
)
def test_donated_inputs_are_freed(program, passes, most):
    assert max(on_ranks(most_inputs_alive, 2, program, passes)) <= most
