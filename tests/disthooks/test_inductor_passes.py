"""Passes that were written for Inductor, in a registry."""

import pytest
import torch
from torch._inductor import custom_graph_pass
from torch._inductor.pattern_matcher import (
    Arg,
    CallFunction,
    PatternMatcherPass,
    register_graph_pattern,
)

from disthooks import HookRegistry, instruments
from disthooks.testing import apply_passes
from tests.helpers import cache_hits

aten = torch.ops.aten
X = torch.eye(2)


def square(x):
    return x @ x


class Scale(custom_graph_pass.CustomGraphPass):
    """Its factor is in a file, which only its `uuid` can answer for."""

    def __init__(self, path, keyed=True):
        self.path, self.keyed = path, keyed

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.mm.default):
            node.target, node.args = aten.addmm.default, (node.args[0], *node.args)
            node.kwargs = {"beta": 0, "alpha": int(self.path.read_text())}

    def uuid(self):
        return self.path.read_bytes() if self.keyed else None


def run(hook, **options):
    torch._dynamo.reset()
    hooks = HookRegistry(**options)
    hooks.register(hook)
    return hooks.compile(square)(X)[0, 0].item(), cache_hits()


def test_a_custom_graph_pass_is_keyed_by_its_uuid(tmp_path, caplog):
    (path := tmp_path / "factor").write_text("3")
    assert [run(Scale(path)), run(Scale(path))] == [(3, 0), (3, 1)]
    path.write_text("5")
    assert run(Scale(path)) == (5, 1)
    assert "bypassed" not in caplog.text
    assert [run(Scale(path, keyed=False)) for _ in range(2)] == [(5, 1)] * 2
    assert "'Scale' has None for its uuid()" in caplog.text


def test_its_code_counts_even_if_its_uuid_stays(tmp_path):
    class Nothing(Scale):
        def __call__(self, graph):
            pass

    (path := tmp_path / "factor").write_text("3")
    assert [run(Scale(path)), run(Nothing(path))] == [(3, 0), (1, 0)]


@pytest.mark.skipif(
    not hasattr(custom_graph_pass, "CustomInferenceAwareGraphPass"), reason="this torch has none"
)
def test_a_pass_that_asks_whether_it_is_inference():
    class Aware(custom_graph_pass.CustomInferenceAwareGraphPass):
        def __call__(self, graph, is_inference):
            seen.append(is_inference)

        def uuid(self):
            return "aware"

    seen = []
    run(Aware())
    assert seen == [True]


def scaling_patterns(factor):
    patterns = PatternMatcherPass(pass_name="scale")

    @register_graph_pattern(CallFunction(aten.mm.default, Arg(), Arg()), pass_dict=patterns)
    def scale(match, left, right):
        match.replace_by_example(
            lambda a, b: torch.addmm(a, a, b, beta=0, alpha=factor), [left, right]
        )

    return patterns


def test_a_pattern_matcher_pass(caplog):
    assert [run(scaling_patterns(factor)) for factor in (3, 3, 5)] == [(3, 0), (3, 1), (5, 1)]
    assert "bypassed" not in caplog.text
    run(scaling_patterns(3), instruments=[statistics := instruments.Statistics()])
    assert statistics.counts["scale"] == {"matches": 1}
    assert "addmm" in apply_passes(scaling_patterns(3), square, X).after.code
