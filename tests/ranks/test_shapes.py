"""Sizes that are known only at run time, through compile and through export."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import disthooks
from comms import RankMismatchError
from tests.helpers import (
    ROOT,
    all_gather,
    all_reduce,
    all_to_all,
    cpu_only,
    environment,
    free_port,
    graphs_compiled,
    on_ranks,
    outcomes,
    reduce_scatter,
)

PASSES = "default,compress:codec=bf16:min_kb=0.1"


class Selective(nn.Module):
    """Feeds every kind of collective with rows chosen by `keep`, which all ranks share."""

    def __init__(self, how):
        super().__init__()
        self.how, self.size = how, dist.get_world_size()

    def forward(self, x, keep):
        if self.how == "nonzero":
            rows = x[keep.nonzero()[:, 0]]
        elif self.how == "mask":
            rows = x[keep]
        else:
            count = keep.sum().item() if self.how == "item" else keep.sum()[None].tolist()[0]
            torch._check(count >= 0)
            torch._check(count <= x.shape[0])
            rows = x[:count]
        repeated, splits = torch.cat([rows] * self.size), [rows.shape[0]] * self.size
        summed = all_reduce(rows) + all_reduce(rows * 2)
        return (
            summed,
            all_gather(rows, self.size),
            reduce_scatter(repeated, self.size),
            all_to_all(repeated, splits, splits),
        )


def example(length, kept):
    # Small whole numbers, which bfloat16 carries exactly.
    return torch.arange(length * 3.0).view(-1, 3) % 5 + dist.get_rank(), torch.arange(length).flip(
        0
    ) < kept


def selective(how, folder):
    module, hooks = Selective(how), disthooks.HookRegistry(PASSES)
    compiled = hooks.compile(module)
    length = torch.export.Dim("length", max=1000)
    program = hooks.export(module, example(20, 4), dynamic_shapes=({0: length}, {0: length}))
    torch.export.save(program, path := folder / f"{dist.get_rank()}.pt2")
    loaded = torch.export.load(path).module()
    assert (
        sum(
            "comms" in str(node.target) and "check" not in str(node.target)
            for node in program.graph.nodes
        )
        >= 4
    )
    graphs = graphs_compiled()
    for kept in (4, 0, 1, 17):
        torch.testing.assert_close(compiled(*example(20, kept)), module(*example(20, kept)))
        torch.testing.assert_close(loaded(*example(33, kept)), module(*example(33, kept)))
    assert graphs_compiled() - graphs == 1
    assert not torch._dynamo.utils.counters["graph_break"]


@pytest.mark.parametrize(("how", "size"), [("nonzero", 2), ("mask", 3), ("item", 2), ("tolist", 2)])
@pytest.mark.usefixtures("shared_graphs")
def test_data_dependent_sizes(how, size, tmp_path):
    on_ranks(selective, size, how, tmp_path)


def branch(x):
    total = all_reduce(x)
    return all_reduce(x, "max") if total[0].item() > 0 else all_reduce(x, "min")


def branching():
    for capture in (True, False):
        compiled = disthooks.HookRegistry(capture_data_dependent=capture).compile(branch)
        for sign in (1.0, -1.0):
            assert compiled(torch.tensor([sign * (1 + dist.get_rank())])) == 2 * sign

    def conditional(x, p):
        return torch.cond(
            p, lambda x: all_reduce(x), lambda x: all_reduce(x, "max"), (all_reduce(x),)
        )

    compiled = disthooks.HookRegistry().compile(conditional, fullgraph=True)
    assert [float(compiled(torch.ones(1), torch.tensor(p))) for p in (True, False, True)] == [
        4,
        2,
        4,
    ]


def test_a_program_that_branches_on_a_value():
    on_ranks(branching, 2)


class Sums(nn.Module):
    def __init__(self, op="sum"):
        super().__init__()
        self.op = op

    def forward(self, a, b):
        return all_reduce(a, self.op), all_reduce(b, self.op), all_gather(b @ b, 2), a @ b


def aot_inductor(folder):
    inputs = (torch.ones(2, 2), torch.full((2, 2), 3.0))
    program = disthooks.HookRegistry(PASSES).export(Sums(), inputs)
    path = str(folder / "program.pt2")
    if dist.get_rank() == 0:  # AOTInductor does not lock the files of one program in its cache.
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    dist.barrier()
    torch.testing.assert_close(
        tuple(torch._inductor.aoti_load_package(path)(*inputs)), Sums()(*inputs)
    )
    with pytest.raises(RuntimeError, match="cannot be differentiated"):
        program.module()(inputs[0].requires_grad_(), inputs[1])[0].sum().backward()


def test_aot_inductor(tmp_path):
    on_ranks(aot_inductor, 2, tmp_path)


def exported_differently():
    inputs = (torch.ones(2, 2), torch.ones(2, 2))
    disthooks.HookRegistry().export(Sums("max" if dist.get_rank() else "sum"), inputs).module()(
        *inputs
    )


def test_an_exported_program_keeps_its_check():
    assert [type(outcome.error) for outcome in outcomes(exported_differently, 2)] == [
        RankMismatchError
    ] * 2


LOAD = """
import sys, torch, comms
comms.init_comms()
results = torch.export.load(sys.argv[1]).module()(torch.ones(2, 2), torch.full((2, 2), 3.0))
assert "disthooks" not in sys.modules
print([result.unique().item() for result in results])
"""


@cpu_only
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the sample")
def test_a_stored_program_of_format_1_runs_with_comms_alone():
    command = [sys.executable, "-c", LOAD, ROOT / "tests/samples/exported-1.pt2"]
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [
        subprocess.Popen(
            command, env=environment(RANK=r, **shared), stdout=subprocess.PIPE, text=True
        )
        for r in range(2)
    ]
    assert [rank.communicate(timeout=200)[0] for rank in ranks] == ["[2.0, 6.0, 18.0, 6.0]\n"] * 2
