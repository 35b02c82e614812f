"""What passes add to a graph, on the model of CUDA's streams and memory."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from comms.dispatch.bound import bind
from comms.spec import Spec
from tests.helpers import cpu_only, needs_fbgemm, relative_error
from tests.ranks import test_stream_order as model
from tests.tensor_parallel import WIDTH, ByHand, compiled, counted, step

pytestmark = [cpu_only, needs_fbgemm]
SCHEDULES = (
    model.blocking,
    model.overlapped,
    model.from_two_streams,
    model.finished_on_another_stream,
    model.beside_other_users_of_the_streams,
)


class Copy(model.Collective):
    def __init__(self, kind, codec, number):
        rank, size = dist.get_rank(), dist.get_world_size()
        shapes = [(20, 67), (9,)] if number % 2 else [(8, 256)]
        everyone = [model.values_of_all_ranks(number, *shape) for shape in shapes]
        source, details = 1, {"root": 1}
        if kind == "permute":
            source, details = rank - 1, {"to": "+".join(map(str, [*range(1, size), 0]))}
        self._tolerance = model.TOLERANCES[codec]
        self._expected = [each[source].tolist() for each in everyone]
        bound = bind(str(Spec(kind, "0", size, "cpu", "", "same_host", codec, **details)))
        inputs = [each[rank].clone() for each in everyone]
        self.pending = bound.communicator.track(bound.start(inputs, []))
        for each in inputs:  # The graph may use their memory for something else.
            each.zero_()


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_broadcasts_and_permutes(backend):
    both = itertools.product(("broadcast", "permute"), model.TOLERANCES)
    starts = [functools.partial(Copy, *each) for each in both]
    cases = (functools.partial(*each) for each in itertools.product(SCHEDULES, starts))
    model.assert_clean(backend, "aaa", *cases)


def cut_in_pieces(passes, gpu):
    """`model.assert_clean` finds races and early frees. This checks the values."""
    torch.compiler.reset()
    block, x = ByHand(), model.values_of_all_ranks(0, 7, WIDTH)[:1]
    run, record = compiled(f"default,{passes}", block)
    assert relative_error(step(run, x), step(block, x)) < 1e-5
    assert counted(record, "chunked" if "chunk" in passes else "cut by tokens")


@pytest.mark.parametrize("hosts", ["aaa", "aba"])
def test_chunk_and_sequence_parallel(hosts):
    chunk = "chunk:min_kb=0:pieces=2"
    pipelines = (chunk, "sequence_parallel", f"sequence_parallel,{chunk}")
    model.assert_clean("nccl", hosts, *(functools.partial(cut_in_pieces, p) for p in pipelines))
