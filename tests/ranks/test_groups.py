"""A group is what its owner made it."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from disthooks.compat import private
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    both_routes,
    cpu_only,
    on_ranks,
    outcomes,
    reduce_scatter,
)
from tests.ranks.sums import is_odd

pytestmark = cpu_only


class Counting(dist.ProcessGroup):
    """Has just the methods that PyTorch's functional collectives call."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner, self.calls, self.label = dist.ProcessGroupGloo(store, rank, size), 0, None

    def allreduce(self, tensors, options):
        self.calls += 1
        return self.inner.allreduce(tensors, options)

    def allgather_into_tensor_coalesced(self, outputs, inputs, options):
        self.calls += 1
        return self.inner._allgather_base(outputs[0], inputs[0], options)

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, options):
        self.calls += 1
        total = inputs[0].clone()
        (work := self.inner.allreduce([total])).wait()
        outputs[0].copy_(total.chunk(self.size())[self.rank()])
        return work

    def alltoall_base(self, *arguments):
        self.calls += 1
        return self.inner.alltoall_base(*arguments)

    def getBackendName(self):
        return "counting"

    def _set_group_name(self, name):
        self.label = name

    @property
    def group_name(self):
        return self.label


def one_of_each(x, group):
    size = dist.get_world_size()
    ones = [1] * size
    gathered, scattered = all_gather(x, size, group), reduce_scatter(x, size, "sum", group)
    return all_reduce(x, "sum", group), gathered, scattered, all_to_all(x, ones, ones, group)


def other_backends(passes):
    private.fake_store()
    dist.Backend.register_backend("counting", Counting, devices=["cpu"])
    fake, counting = (dist.new_group(backend=name) for name in ("fake", "counting"))
    x, hooks = torch.randn(dist.get_world_size(), 2), disthooks.HookRegistry(passes)
    if is_odd():  # Nobody else is needed.
        assert torch.equal(hooks.compile(all_reduce)(x, "sum", fake.group_name), x)
        assert torch.equal(comms.all_reduce(x, group=fake), x)
    results = hooks.compile(one_of_each)(x, counting.group_name)
    torch.testing.assert_close(results, one_of_each(x, "0"))
    torch.testing.assert_close(comms.all_reduce(x, group=counting), results[0])
    assert counting.calls == 5


def two_threads(passes):
    """Each rank's one thread waits for seconds for the other rank's, and both at once."""
    side, errors = dist.new_group(), []
    hooks = disthooks.HookRegistry(passes)
    steps = [hooks.compile(lambda x, g=g: all_reduce(x, "sum", g)) for g in ("0", side.group_name)]

    def work(number):
        try:
            for count in range(30):
                time.sleep(4 if count == 1 and dist.get_rank() == number else 0.001 * number)
                assert steps[number](torch.full((2 + number,), count))[0] == 2 * count
        except Exception as error:
            errors.append(error)

    for number, step in enumerate(steps):
        step(torch.full((2 + number,), 0))
    (thread := threading.Thread(target=work, args=(1,))).start()
    work(0)
    thread.join()
    assert not errors


def lazy_bits(passes):
    x = torch.randn(4, dtype=torch.complex64)
    for lazy in (x.conj(), x.conj().imag, torch._neg_view(torch.randn(4))):
        plain = lazy.resolve_conj().resolve_neg().contiguous()
        # Inductor itself drops the negative bit of an input that it copies, even in `x * 2`.
        calls = [comms.all_reduce, all_reduce] if lazy.is_conj() else [comms.all_reduce]
        torch.testing.assert_close(all_reduce(lazy), all_reduce(plain))
        torch.testing.assert_close(comms.all_reduce(lazy), all_reduce(plain))
        for call in calls:
            torch.compiler.reset()
            compiled = disthooks.HookRegistry(passes).compile(lambda x, call=call: call(x) * 2)
            torch.testing.assert_close(compiled(lazy), all_reduce(plain) * 2)
    made_inside = disthooks.HookRegistry(passes).compile(lambda x: all_reduce(x.conj()))
    torch.testing.assert_close(made_inside(x), all_reduce(x.conj().resolve_conj()))


@both_routes
@pytest.mark.parametrize("case", [other_backends, two_threads, lazy_bits])
def test_groups_and_tensors_are_taken_as_they_are(case, passes):
    on_ranks(case, 3 if case is other_backends else 2, passes)


def impatient_group():
    comms.init_comms(timeout=600)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    comms.all_reduce(torch.ones(1), group=group)
    time.sleep(30 * is_odd())
    comms.all_reduce(torch.ones(1), group=group)


def test_a_group_keeps_its_own_timeout():
    assert "rank 1 stalled: no answer in 3 s" in str(outcomes(impatient_group, 2, grace=1)[0].error)
