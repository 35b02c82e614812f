"""`sequence_parallel` on real ranks, against the whole model or against eager."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import layer_norm

import disthooks
from tests import tensor_parallel
from tests.helpers import (
    all_reduce,
    assert_same_on_all_ranks,
    cache_hits,
    cpu_only,
    needs_fbgemm,
    on_ranks,
    relative_error,
)
from tests.sharded import flat
from tests.tensor_parallel import WIDTH, ByHand, compiled, counted, saved_bytes, split_blocks, step

ALONE = "default,sequence_parallel"
BOTH = f"{ALONE},chunk:min_kb=0:pieces=2"


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("passes", [ALONE, BOTH])
@pytest.mark.parametrize(("model", "norms"), [("llama", 3), ("blocks", 2)])
def test_it_matches_the_whole_model(model, norms, passes, size):
    for record in on_ranks(getattr(tensor_parallel, model), size, passes):
        assert counted(record, "cut by tokens") == {"forward": norms, "backward": 2}
        assert bool(counted(record, "chunked")) == (passes == BOTH)


@pytest.mark.parametrize(("size", "passes"), [(2, ALONE), (3, ALONE), (2, BOTH), (3, BOTH)])
def test_experts_have_no_all_reduce_to_cut(size, passes):
    for record in on_ranks(tensor_parallel.experts, size, passes):
        assert set(record.reasons["sequence_parallel"]) == {"it is no all-reduce"}


def all_token_counts(passes):
    run, record = compiled(passes, model := ByHand())
    for tokens in (8, 2, 3, 4, 7, 31):
        torch._dynamo.mark_dynamic(x := torch.randn(1, tokens, WIDTH), 1)
        x.requires_grad_()
        model.zero_grad()
        (output := run(x)).sin().sum().backward()
        found = flat([output, x.grad, *(each.grad for each in model.parameters())])
        assert relative_error(found, step(model, x)) < 1e-5
    assert len(record.graphs) == 3  # the joint one, forward and backward
    return record


@pytest.mark.parametrize("passes", [ALONE, BOTH])
def test_symbolic_and_uneven_token_counts_take_one_graph(passes):
    for record in on_ranks(all_token_counts, 3, passes):
        assert counted(record, "cut by tokens") == {"forward": 2, "backward": 2}


def beside_default(options):
    model, x = ByHand(**options), torch.randn(5, 40, WIDTH, requires_grad=True)
    results = []
    for passes in ("default", ALONE):
        run, record = compiled(passes, model)
        results.append((step(run, x), saved_bytes(run, x)))
    (wanted, usual_bytes), (found, nbytes) = results
    assert relative_error(found, wanted) < 1e-5 and counted(record, "cut by tokens")
    return nbytes / usual_bytes


@pytest.mark.parametrize("options", [{"dropout": 0.3}, {"checkpointed": True}])
def test_it_saves_less_for_backward_and_gives_the_same_values(options):
    assert max(on_ranks(beside_default, 3, options)) < 0.9


def normed(x, residual, gain, number=2):
    return layer_norm(all_reduce(x) * number + residual, (WIDTH,), gain)


def ranks_that_differ():
    rank = dist.get_rank()
    torch.manual_seed(0)
    x, residual, gain = (
        torch.randn(6, WIDTH) + rank,
        torch.randn(6, WIDTH),
        torch.randn(WIDTH),
    )
    run, _ = compiled(ALONE, normed)
    for rounding in (1, 1 + 1e-7 * rank):
        arguments = (x, residual * rounding, gain)
        torch.testing.assert_close(run(*arguments), normed(*arguments), rtol=1e-4, atol=1e-4)
    swapped, nudged = residual.roll(rank, 0), gain + 0.01 * (rank == 2)
    for arguments in ((x, swapped, gain), (x, residual, nudged)):
        with pytest.raises(RuntimeError, match=r"sequence_parallel cannot .* helpers\.py:\d+"):
            run(*arguments)
    for function, options, *number in (
        (lambda *values: normed(*values, 2 + rank), {}),
        (lambda *values: (torch.sin if rank else torch.cos)(normed(*values)), {}),
        (normed, {"dynamic": True}, 2 + rank),
    ):
        with pytest.raises(RuntimeError, match="sequence_parallel cannot"):
            compiled(ALONE, function, **options)[0](x, residual, gain, *number)

    def own_columns(*values):
        return normed(*values).chunk(3, -1)[rank] * 2

    found = compiled(ALONE, own_columns)[0](x, residual, gain)
    torch.testing.assert_close(found, own_columns(x, residual, gain), rtol=1e-4, atol=1e-4)


@cpu_only
def test_work_that_differs_between_ranks_gives_an_error_or_the_right_value():
    on_ranks(ranks_that_differ, 3)


def from_the_cache():
    """The second rank finds the first one's graph in the cache, and must not take it."""
    torch.manual_seed(0)
    arguments = torch.randn(6, WIDTH), torch.randn(6, WIDTH), torch.randn(WIDTH)
    found = disthooks.HookRegistry(ALONE).compile(normed)(*arguments)
    torch.testing.assert_close(found, normed(*arguments), rtol=1e-4, atol=1e-4)
    return cache_hits()


@pytest.mark.usefixtures("shared_graphs")
def test_each_rank_has_its_own_graph_in_the_cache():
    assert [on_ranks(from_the_cache, 2) for _ in range(2)] == [[0, 0], [1, 1]]


def compressed_under_autocast():
    split, whole = split_blocks()
    run, record = compiled(f"{BOTH},compress:min_kb=0", split)
    with torch.autocast((x := torch.randn(3, 11, WIDTH)).device.type, torch.bfloat16):
        found, wanted = run(x), whole(copy.deepcopy(x))
    found.sum().backward()
    assert 0 < relative_error(found.detach(), wanted.detach()) < 0.03
    assert_same_on_all_ranks(found)
    return record


@needs_fbgemm
def test_it_composes_with_compress_and_autocast():
    for record in on_ranks(compressed_under_autocast, 2):
        assert all(counted(record, what) for what in ("cut by tokens", "chunked", "compressed"))
