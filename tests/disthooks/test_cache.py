"""The cache is hit with hooks on, and is never stale."""

import functools
import importlib
import os
import random
import re
import runpy
import sys
import threading
import time
import types
from dataclasses import dataclass

import pytest
import torch

from disthooks import HookRegistry, Pass
from disthooks.compat.tracing import fake_world
from disthooks.driver.cache_key.fingerprint import Unkeyable, fingerprint
from tests.helpers import ROOT, cache_hits, cpu_only, graphs_compiled, torchrun

aten = torch.ops.aten


def scale(graph, factor):
    for node in graph.find_nodes(op="call_function", target=aten.mm.default):
        node.target, node.args = aten.addmm.default, (node.args[0], *node.args)
        node.kwargs = {"beta": 0, "alpha": factor}


def square(x):
    return x @ x


def restart(hook, **options):
    """The result of a fresh process, and whether it came from the cache."""
    torch._dynamo.reset()
    hooks, hits = HookRegistry(), cache_hits()
    hooks.register(hook, name="hook", **options)
    return hooks.compile(square)(torch.eye(2))[0, 0].item(), cache_hits() > hits


@dataclass(frozen=True)
class Scale(Pass):
    factor: int

    def apply(self, graph, ctx):
        scale(graph, self.factor)


def by_source(factor):
    return eval(f"lambda graph, ctx: scale(graph, {factor})")


def by_attribute(factor):
    class Holder:
        def hook(self, graph, ctx):
            scale(graph, self.settings["factor"])

    holder = Holder()
    holder.settings = {"factor": factor}
    return holder.hook


@pytest.mark.parametrize(
    "make",
    [
        Scale,
        by_source,
        by_attribute,
        lambda factor: lambda graph, ctx: scale(graph, factor),
        lambda factor: lambda graph, ctx, factor=factor: scale(graph, factor),
        lambda factor: functools.partial(lambda graph, ctx, by: scale(graph, by), by=factor),
    ],
)
def test_an_edit_misses_and_a_rerun_hits(make):
    assert [restart(make(factor)) for factor in (10, 100, 10)] == [
        (10, False),
        (100, False),
        (10, True),
    ]


@pytest.mark.parametrize(
    "source",
    [
        "import helpers_b\ndef hook(graph, ctx): return helpers_b.factor()",
        "from helpers_b import factor\ndef hook(graph, ctx): return factor()",
        "def hook(graph, ctx):\n    from helpers_b import factor\n    return factor()",
        "import helpers_b\ndef hook(graph, ctx): return getattr(helpers_b, ctx.phase)()",
        "import helpers_b\ndef hook(graph, ctx): return helpers_b.Settings().factor",
    ],
)
def test_helpers_in_other_modules(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "helpers_a.py").write_text(source)
    keys = []
    for number in (10, 100, 10):
        (tmp_path / "helpers_b.py").write_text(
            f"from functools import cache\nLIMIT = {number}\n@cache\ndef factor(): return LIMIT\n"
            "class Settings:\n    @property\n    def factor(self): return factor()"
        )
        for name in ("helpers_a", "helpers_b"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        keys.append(fingerprint(importlib.import_module("helpers_a").hook))
    assert keys[0] == keys[2] != keys[1]


def test_what_hides_behind_a_library_object():
    def dispatching(factor):
        helper = functools.singledispatch(lambda x: 1)
        helper.register(int, lambda x: factor)
        return fingerprint(lambda graph, ctx: helper(1), vouched=True)

    assert dispatching(10) == dispatching(10) != dispatching(100)
    assert fingerprint(re.compile("a")) != fingerprint(re.compile("a", re.I))

    def reads(graph, ctx):
        ctx.count("a")
        with open("settings") as file:
            return list(file)

    with pytest.raises(Unkeyable, match="reads files"):
        fingerprint(reads)
    assert fingerprint(lambda graph, ctx: open("log", "a").close())


def test_the_environment_is_part_of_the_key(monkeypatch):
    results = []
    for factor in ("10", "100", "10"):
        monkeypatch.setenv("MY_FACTOR", factor)
        results.append(restart(lambda graph, ctx: scale(graph, int(os.environ["MY_FACTOR"]))))
    assert results == [(10, False), (100, False), (10, True)]


def test_a_hook_that_reads_a_file_bypasses_the_cache_unless_it_has_a_key(tmp_path, caplog):
    (file := tmp_path / "factor").write_text("10")

    def hook(graph, ctx):
        scale(graph, int(file.read_text()))

    assert [restart(hook), restart(hook)] == [(10, False)] * 2
    assert (
        caplog.text.count("the compile cache is bypassed, because the hook 'hook' may read files")
        == 1
    )
    assert [restart(hook, cache_key=file.read_text) for _ in range(2)] == [(10, False), (10, True)]
    file.write_text("100")
    assert restart(hook, cache_key=file.read_text) == (100, False)


@pytest.mark.parametrize(
    "held", [threading.Lock(), iter([1]), random, random.Random(), torch.ones(1 << 20)]
)
def test_state_that_cannot_be_keyed(held):
    with pytest.raises(Unkeyable):
        fingerprint(lambda graph, ctx: held)


def test_a_computed_attribute_name():
    config = types.ModuleType("config")
    results = []
    for config.inference in (10, 100, 10):
        results.append(restart(lambda graph, ctx: scale(graph, getattr(config, ctx.phase))))
    assert results == [(10, False), (100, False), (10, True)]


def test_a_hook_that_decides_by_where_a_node_came_from(tmp_path):
    def by_line(graph, ctx):
        for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
            node.update_arg(1, int(re.findall(r"line (\d+)", node.stack_trace)[-1]))

    def result(line):
        torch._dynamo.reset()
        (path := tmp_path / f"model_{line}.py").write_text(
            "\n" * (line - 1) + "f = lambda x: x * 7"
        )
        function = runpy.run_path(str(path))["f"]
        x, hits = torch.eye(2).requires_grad_(), cache_hits()
        y = HookRegistry([by_line]).compile(function)(x)
        y.backward(torch.eye(2))
        return y[0, 0].item(), x.grad[0, 0].item(), cache_hits() > hits

    assert [result(line) for line in (2, 3, 2)] == [(2, 2, False), (3, 3, False), (2, 2, True)]


def test_a_hook_that_counts_its_graphs(caplog):
    def second_result(second):
        torch._dynamo.reset()
        count = 1

        def hook(graph, ctx):
            nonlocal count
            scale(graph, count := count + 1)

        hooks = HookRegistry([hook])
        hooks.compile(square)(torch.eye(2))
        return hooks.compile(second)(torch.eye(2))[0, 0].item()

    assert second_result(lambda x: x @ x + 0) == second_result(lambda x: (x @ x).abs()) == 3
    assert "the hook 'hook' reads data that changes when the hooks run" in caplog.text


def test_a_hook_that_only_appends_to_a_list_hits():
    def result():
        phases = []
        return restart(lambda graph, ctx: phases.append(ctx.phase)), phases

    assert [result(), result()] == [((1, False), ["inference"]), ((1, True), [])]


def test_a_bypass_recompiles_only_after_an_edit():
    state = {"factor": 10, "graphs": 0}

    def hook(graph, ctx):
        time.time()
        state["graphs"] += 1
        scale(graph, state["factor"])

    hooks, results = HookRegistry([hook]), []
    for state["factor"] in (10, 10, 10, 100, 100):
        results.append(hooks.compile(square)(torch.eye(2))[0, 0].item())
    assert (results, graphs_compiled()) == ([10, 10, 10, 100, 100], 2)


def test_the_order_of_hooks_is_part_of_the_key():
    def result(*factors):
        torch._dynamo.reset()
        hooks = HookRegistry()
        for factor in factors:
            hooks.register(Scale(factor), name=f"by{factor}")
        return hooks.compile(square)(torch.eye(2))[0, 0].item()

    assert (result(2, 3), result(3, 2)) == (2, 3)


def test_ranks_and_groups_that_share_a_cache_folder():
    def by_rank(graph, ctx):
        scale(graph, ctx.rank + 10 * torch.distributed.get_world_size())

    results = []
    for rank, size in ((0, 2), (1, 2), (0, 3), (0, 2)):
        with fake_world(rank, size, {}):
            results.append(restart(by_rank))
    assert results == [(20, False), (21, False), (30, False), (20, True)]


def gradient(compile_, between=lambda: None):
    torch._dynamo.reset()
    x = torch.eye(2).requires_grad_()
    loss = compile_(lambda x, w: x @ w)(x, torch.eye(2))
    between()
    loss.backward(torch.eye(2))
    return x.grad[0, 0].item()


def test_an_edit_between_forward_and_backward_is_not_cached():
    factor = [10]
    hooks = HookRegistry([lambda graph, ctx: scale(graph, factor[0])])
    assert gradient(hooks.compile, between=lambda: factor.__setitem__(0, 100)) == 100
    factor[0] = 10
    assert [gradient(hooks.compile), gradient(hooks.compile), cache_hits()] == [10, 10, 1]


def test_hooks_installed_between_forward_and_backward_do_not_poison_the_cache():
    installed = []
    try:
        assert (
            gradient(torch.compile, lambda: installed.append(HookRegistry([Scale(10)]).install()))
            == 1
        )
    finally:
        installed[0].remove()
    assert gradient(torch.compile) == 1


TRAINING = """
import threading

import torch
import torch.distributed as dist

import disthooks
from launch.nan_guard import nan_guard
from launch.ring_all_gather import ring_all_gather
from tests.helpers import cache_hits

world = disthooks.init_comms()
group, lock, data = world.group("dp"), threading.Lock(), torch.randn(1024, 1024)
hooks = disthooks.HookRegistry("default,sequence_parallel,chunk,compress:codec=bf16")
model = disthooks.data_parallel(torch.nn.Linear(32, 32, bias=False))

{hooks}

def by_group(graph, ctx):
    ctx.count("ranks", dist.get_world_size(group) + world.size + world.mesh.size())

for hook in (small_first, GatherInBf16(1), by_group, nan_guard, ring_all_gather):
    hooks.register(hook)
x = torch.full((1, 32), 1.0 + world.rank)
hooks.compile(model)(x).backward(torch.ones_like(x))
print(f"gradient {{model.weight.grad[0, 0]}} hits {{cache_hits()}}")
"""


@cpu_only
def test_the_hooks_of_the_manual_and_the_examples_hit_in_a_second_job(tmp_path):
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/writing-a-pass.md").read_text()
    wanted = (
        r"@hooks.register\n.*?\n\n",
        r"(?<=# file: my_passes.py\n).*?(?=```)",
        r"(?<=# file: halves.py\n).*?(?=```)",
    )
    hooks = "\n".join(re.findall(each, pages, re.S)[-1] for each in wanted)
    (script := tmp_path / "train.py").write_text(TRAINING.format(hooks=hooks))
    for hits in (0, 1):
        result = torchrun(2, script)
        assert result.stdout.count(f"gradient 1.5 hits {hits}") == 2, result.stdout
        assert "bypassed" not in result.stderr
