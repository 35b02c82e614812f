"""Shared memory, the backend and the codecs, against torch.distributed."""

import functools
import itertools
import os
import random
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import comms
import disthooks
from comms.dispatch.communicator import communicator_for
from comms.spec import Spec
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    assert_same_on_all_ranks,
    cpu_only,
    megabytes,
    needs_fbgemm,
    on_ranks,
    reduce_scatter,
    relative_error,
)

ROUTES = ("same_host", "backend")


def run(kind, inputs, op="", splits=(), **fields):
    spec = Spec(kind, "0", dist.get_world_size(), inputs[0].device.type, op, **fields)
    op = getattr(torch.ops.comms, kind).default
    if spec.donated:
        return op.direct(inputs, str(spec), list(splits), [])
    before = [x.clone() for x in inputs]
    results = op(inputs, str(spec), list(splits), [])
    # As the schema promises.
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    assert len({x.untyped_storage() for x in (*inputs, *results)}) == 2 * len(inputs)
    return results


def uneven(scale):
    """Splits with an empty message, and a last rank that receives nothing."""
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = [
        [0 if to == size - 1 else (3 * of + to + 1) * scale for to in range(size)]
        for of in range(size)
    ]
    return [row[rank] for row in rows], rows[rank]


def exact_collectives(routes=ROUTES):
    size = dist.get_world_size()
    torch.manual_seed(dist.get_rank())
    dtypes = (
        torch.float32,
        torch.float64,
        torch.float16,
        torch.bfloat16,
        torch.int32,
        torch.int64,
        torch.uint8,
    )
    shapes = ([(0,)], [(6,)], [(6, 5), (12,), (0, 3), (6, 1)], [(6 * 20011,), (18,)])
    for route, dtype, some in itertools.product(routes, dtypes, shapes):
        inputs = [torch.randint(0, 5, shape).to(dtype) for shape in some]
        for op in ("sum", "max", "min", "product"):
            torch.testing.assert_close(
                run("all_reduce", inputs, op, route=route),
                [all_reduce(x, op) for x in inputs],
                rtol=0,
                atol=0,
            )
            torch.testing.assert_close(
                run("reduce_scatter", inputs, op, route=route),
                [all_reduce(x, op).tensor_split(size)[dist.get_rank()] for x in inputs],
                rtol=0,
                atol=0,
            )
        torch.testing.assert_close(
            run("all_gather", inputs, route=route), [all_gather(x, size) for x in inputs]
        )
    for route, scale in itertools.product(routes, (0, 1, 9001)):
        received, sent = uneven(scale)
        x = torch.randn(sum(sent), 3)
        assert torch.equal(
            run("all_to_all", [x], splits=received + sent, route=route)[0],
            all_to_all(x, received, sent),
        )
    for route in routes:
        x = torch.randn(300, 301).T
        (mean,) = run("all_reduce", [x], "avg", route=route)
        torch.testing.assert_close(mean, all_reduce(x.contiguous()) / size)
        assert_same_on_all_ranks(mean)
        assert run("all_gather", [torch.tensor(True)], route=route)[0].tolist() == [True] * size


@pytest.mark.parametrize("size", [2, 3])
def test_exact_collectives(size):
    on_ranks(exact_collectives, size)


def half_precision():
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for dtype in (torch.float16, torch.bfloat16):
        terms = [every_value.roll(977 * rank * rank).view(dtype) for rank in range(3)]
        exact = (terms[0].float() + terms[1].float() + terms[2].float()).to(dtype)
        torch.testing.assert_close(
            comms.all_reduce(terms[dist.get_rank()]), exact, rtol=0, atol=0, equal_nan=True
        )
    tiny = torch.arange(1, 50, dtype=torch.int16).view(torch.float16)
    for route in ROUTES:
        assert torch.equal(run("all_reduce", [tiny], "avg", route=route)[0], tiny)
    assert comms.all_reduce(torch.tensor(40000.0).half(), "avg") == 40000


def large_averages():
    """In one hop, in two, and by Gloo's own ring."""
    for numel, route in itertools.product((6, 600_000, 9_000_000), ROUTES):
        x = torch.full((numel,), 48000.0).half()
        for kind in ("all_reduce", "reduce_scatter"):
            (mean,) = run(kind, [x], "avg", route=route)
            assert mean.min() == mean.max() == 48000


@cpu_only
@pytest.mark.parametrize("hosts", ["ab", "abc", "abb"])
def test_a_float16_average_does_not_overflow_between_hosts(hosts):
    on_ranks(large_averages, hosts)


@cpu_only
def test_shared_memory_adds_16_bit_floats_in_fp32():
    on_ranks(half_precision, 3)


def random_buckets():
    """Shares and chunks that end anywhere among the tensors, some of them reduced in place."""
    rank, size, chance = dist.get_rank(), dist.get_world_size(), random.Random(0)
    for number in range(150):
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.float64])
        lengths = [int(2 ** chance.uniform(0, 17.5)) - 1 for _ in range(chance.randint(1, 6))]
        torch.manual_seed(number)
        everyone = [torch.randn(size, length).to(dtype) for length in lengths]
        inputs, donated = [x[rank].clone() for x in everyone], chance.getrandbits(len(lengths))
        results = run("all_reduce", inputs, "sum", route="same_host", donated=donated)
        wide = torch.promote_types(dtype, torch.float32)
        for x, result in zip(everyone, results, strict=True):
            assert torch.equal(result, functools.reduce(torch.add, x.to(wide)).to(dtype))


@cpu_only
@pytest.mark.parametrize("size", [2, 3, 5])
def test_shared_memory_adds_any_bucket_in_rank_order(size):
    on_ranks(random_buckets, size)


def mapped(path):
    """The address ranges at which this process has mapped a file with `path` in its name."""
    with open("/proc/self/maps") as maps:
        return {tuple(line.split()[0].split("-")) for line in maps if path in line}


def route_taken(change):
    if dist.get_rank() == 1:
        os.environ.update(change)
    before = mapped("/dev/shm/")  # A listing of the folder would show other processes' files too.
    assert comms.all_reduce(torch.ones(3)).tolist() == [3, 3, 3]
    assert mapped("/dev/shm/") <= before
    shared = communicator_for("0", "cpu").links.shared_memory is not None
    size = sum(int(end, 16) - int(start, 16) for start, end in mapped("memfd:disthooks"))
    assert size < 9 << 20
    assert size > 0 or not shared
    return shared


@cpu_only
def test_all_ranks_share_memory_or_none_does(tmp_path):
    assert on_ranks(route_taken, 3, {}) == [True] * 3
    assert on_ranks(route_taken, 3, {"DISTHOOKS_SAME_HOST": "0"}) == [False] * 3
    assert (
        on_ranks(route_taken, 3, {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)})
        == [False] * 3
    )


def compressed_collectives(routes=ROUTES):
    size, rank = dist.get_world_size(), dist.get_rank()
    torch.manual_seed(rank)
    for route, (codec, bound) in itertools.product(
        routes, {"int8": 0.015, "bf16": 0.004, "int4": 0.2}.items()
    ):
        options = {"route": route, "codec": codec}
        # Tiny, ordinary and huge values in one bucket, in lengths that are no multiple of a row.
        inputs = [
            torch.randn(12 * n) * scale
            for n, scale in ((101, 1e-10), (5000, 1), (77, 1e30), (100, 1e-30))
        ]
        for op, donated in (("sum", 0), ("avg", 15)):
            results = run("all_reduce", [x.clone() for x in inputs], op, donated=donated, **options)
            for x, result in zip(inputs, results, strict=True):
                assert 0 < relative_error(result, all_reduce(x, op)) < bound
                assert_same_on_all_ranks(result)
        for x, result in zip(inputs, run("reduce_scatter", inputs, "avg", **options), strict=True):
            assert 0 < relative_error(result, reduce_scatter(x, size, "avg")) < bound
        for x, result in zip(inputs, run("all_gather", inputs, **options), strict=True):
            assert 0 < relative_error(result, all_gather(x, size)) < bound
            assert_same_on_all_ranks(result)
        for scale, dtype, min_bytes in itertools.product(
            (0, 1, 301), (torch.float32, torch.float16), (0, 4096)
        ):
            received, sent = uneven(scale)
            x = torch.randn(sum(sent), 7).to(dtype)
            (result,) = run(
                "all_to_all", [x], splits=received + sent, min_bytes=min_bytes, **options
            )
            exact = all_to_all(x, received, sent)
            assert result.shape == exact.shape
            assert (
                torch.equal(result, exact)
                if (scale < 2 and min_bytes) or not len(exact)
                else relative_error(result, exact) < bound
            )
        lone = torch.arange(5.0).view(1, 5)[:, 2]  # It counts as contiguous, with a stride of 5.
        to_next, from_last = ([int(r == (rank + by) % size) for r in range(size)] for by in (1, -1))
        assert run("all_to_all", [lone], splits=from_last + to_next, min_bytes=99, **options) == [2]
        for poison in (float("nan"), float("inf"), -float("inf")):
            x = torch.randn(2000)
            x[700] = poison if rank == size - 1 else 0
            (result,) = run("all_reduce", [x], "sum", **options)
            assert not result[700].isfinite()
            assert result[:512].isfinite().all()


@needs_fbgemm
@pytest.mark.parametrize("size", [2, 3, 4])
def test_compressed_collectives(size):
    on_ranks(compressed_collectives, size)


def compressed_forward():
    x, hooks = torch.randn(1 << 16), disthooks.HookRegistry("compress:codec=int8")
    comms.all_reduce(x, codec="int8")
    with torch._functorch.config.patch(error_on_custom_op_aliasing=True):
        assert 0 < relative_error(hooks.compile(lambda x: all_reduce(x))(x), all_reduce(x)) < 0.015


@needs_fbgemm
def test_int8_passes_torchs_check_of_a_graphs_first_run():
    on_ranks(compressed_forward, 2)


def bytes_written():
    os.environ["DISTHOOKS_SAME_HOST"] = "0"
    x = torch.randn(1 << 20)

    def written(codec):
        def total():
            with open("/proc/self/io") as io:
                return next(int(line.split()[1]) for line in io if line.startswith("wchar"))

        comms.all_reduce(x, codec=codec)
        dist.barrier()
        before = total()
        comms.all_reduce(x, codec=codec)
        dist.barrier()
        return total() - before

    return written(None), written("int8")


@cpu_only
@needs_fbgemm
@pytest.mark.parametrize("size", [2, 4])
def test_int8_sends_fewer_bytes_as_the_kernel_counts_them(size):
    for exact, compressed in on_ranks(bytes_written, size):
        assert exact / compressed >= 3.7
        assert compressed <= 2 * (1 << 20) // 256 * 264


def extra_peak_memory(route):
    os.environ["DISTHOOKS_SAME_HOST"] = route
    x = torch.randn(32 << 20)  # large enough that malloc gives all of its buffers back
    comms.all_reduce(x[:9999], codec="int8")
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        comms.all_reduce(x, codec="int8")
    return (megabytes("VmHWM") - before) / (x.nbytes >> 20)


@cpu_only
@needs_fbgemm
@pytest.mark.parametrize(("size", "route"), [(2, "0"), (3, "0"), (3, "1")])
def test_an_int8_all_reduce_takes_little_more_memory_than_its_result(size, route):
    assert 1 < max(on_ranks(extra_peak_memory, size, route)) <= 1.6


def eager_all_reduce():
    world = comms.init_comms({"a": 1, "b": 2})
    x = torch.full((3, 2), 1.0 + world.rank, requires_grad=True)
    assert comms.all_reduce(x.T, "max").tolist() == [[2] * 3] * 2
    alone = comms.all_reduce(x, group=world.group("a"))
    assert torch.equal(alone, x)
    assert alone.data_ptr() != x.data_ptr()
    assert comms.all_reduce(torch.tensor([2**40 + 1]), codec="bf16") == 2**41 + 2
    conjugate = torch.tensor(1 + 2j).conj()
    assert comms.all_reduce(conjugate) == 2 - 4j
    assert comms.all_reduce(conjugate.imag) == comms.all_reduce(conjugate.imag, codec="bf16") == -4
    assert torch.compile(lambda x: comms.all_reduce(x), backend="eager")(x).tolist() == [[3, 3]] * 3
    for error, arguments in {
        "no reduce op 'mean'": {"op": "mean"},
        "no codec 'int3'": {"codec": "int3"},
        "not to 'max'": {"op": "max", "codec": "bf16"},
        "must be a live process group": {"group": "b"},
    }.items():
        with pytest.raises(ValueError, match=error):
            comms.all_reduce(x, **arguments)


def test_eager_all_reduce():
    on_ranks(eager_all_reduce, 2)
