"""Which collectives `compress` encodes, on a fake world of four."""

import pytest
import torch

from disthooks import HookRegistry, PassError, data_parallel
from tests.disthooks.test_passes import A, after
from tests.helpers import (
    all_gather,
    all_reduce,
    all_to_all,
    needs_fbgemm,
)

pytestmark = pytest.mark.usefixtures("fake_groups")


@needs_fbgemm
def test_what_compress_applies_to():
    big = torch.ones(16384)

    def program(big, small):
        lossy = (
            all_reduce(big),
            all_gather(big.half().repeat(2), 4),
            all_to_all(small, [2] * 4, [2] * 4),
        )
        exact = (
            all_reduce(small),
            all_reduce(big, "max"),
            all_reduce(big.int()),
            all_reduce(big.double()),
        )
        return lossy, exact, all_reduce(big, "avg", "pair")

    def coded(passes):
        return "".join("y" if each.codec else "n" for each in after(passes, program, big, A))

    assert coded("compress") == "yyynnnny"
    assert coded("compress:codec=bf16:min_kb=0") == "ynyynnny"
    assert coded("compress:group=pair") == "nnnnnnny"
    assert coded("compress:phase=backward") == "nnnnnnnn"
    with pytest.raises(PassError, match="did you mean 'pair'"):
        coded("compress:group=pear")
    exact, lossy = after("bucket,compress", lambda x, y: (all_reduce(x), all_reduce(y)), big, A)
    assert (exact.nbytes, exact.codec, lossy.nbytes, lossy.codec) == (
        256,
        None,
        65536,
        "int8",
    )


def test_compress_can_be_named_for_each_group_or_phase():
    def program(a):
        return all_reduce(a), all_reduce(a, group="pair"), all_reduce(a.half())

    first, second = "compress:codec=bf16:min_kb=0:group=pair", "compress:codec=bf16:min_kb=1"
    found = after([first, second], program, torch.ones(1024))
    assert [(each._spec.min_bytes, each._origin.changed_by) for each in found] == [
        (1024, ("compress#2",)),
        (0, ("compress",)),
        (0, ()),
    ]


@pytest.mark.parametrize(
    ("pattern", "exact"),
    [
        ("bias", "0.bias 1.bias"),
        ("*.bias", "0.bias 1.bias"),
        (r"^1\.|0.w", "0.weight 1.bias 1.weight"),
        ("none_such", ""),
    ],
)
@pytest.mark.parametrize("earlier", ["", "bucket"])
def test_compress_excludes_parameters(pattern, exact, earlier):
    codecs, hooks = {}, HookRegistry([earlier, f"compress:codec=bf16:min_kb=0:exclude={pattern}"])

    def record(graph, ctx):
        codecs.update({name: c.codec for c in ctx.collectives() for name in c.parameters})

    hooks.register(record, after="compress")
    model = data_parallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)))
    hooks.compile(model)(A).backward(A)
    assert len(codecs) == 4
    assert sorted(name for name, codec in codecs.items() if codec is None) == exact.split()


@pytest.mark.parametrize(("pattern", "apart"), [("^3", False), (r"^1\.", True)])
def test_exclude_knows_tied_names_and_those_in_blocks(pattern, apart):
    exact, hooks = [], HookRegistry(f"compress:codec=bf16:min_kb=0:exclude={pattern}")

    def record(graph, ctx):
        exact.extend(p.parameters + p.aliases for p in ctx.parts() if not p.collective.codec)

    hooks.register(record, after="compress")
    blocks = [torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)) for _ in range(3)]
    model = data_parallel(torch.nn.Sequential(*blocks, blocks[0]))
    compiled = torch.nn.Sequential(*map(hooks.compile, blocks)) if apart else hooks.compile(model)
    compiled(A).backward(A)
    shared = ("0.weight", "0.0.weight", "3.0.weight", "1.0.weight", "2.0.weight")
    assert set(exact) == {shared if apart else ("0.0.weight", "0.0.weight", "3.0.weight")}
