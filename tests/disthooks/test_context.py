import io

import pytest
import torch

from disthooks import HookRegistry, PassError, instruments
from disthooks.graph import text
from disthooks.testing import apply_passes
from tests.helpers import all_reduce, c10d, collectives

pytestmark = pytest.mark.usefixtures("fake_groups")
aten = torch.ops.aten
X = torch.ones(4, 4)


def program(x):
    first = all_reduce(x)
    return all_reduce(first @ x, "max"), all_reduce(x @ x, "min")


def test_what_a_hook_can_read():
    def look(graph, ctx):
        first, second, third = ctx.collectives()
        assert (ctx.rank, ctx.world_size, ctx.stage, ctx.phase) == (0, 4, "post", "inference")
        assert (first.kind, first.group, first.op, first.dtype, first.nbytes) == (
            "all_reduce",
            "0",
            "sum",
            X.dtype,
            64,
        )
        assert first.source.startswith("helpers.py:")
        assert ctx.depends(second, first)
        assert not ctx.depends(third, first)
        assert not ctx.depends(first, second)
        ctx.move(third, before=first)

    assert [each.op for each in collectives(apply_passes(look, program, X).after)] == [
        "min",
        "sum",
        "max",
    ]


def test_moving_later_takes_readers_along():
    def delay(graph, ctx):
        first, _, third = ctx.collectives()
        ctx.move(first, after=third)

    before, after = apply_passes(delay, program, X)
    assert [each.op for each in collectives(before)] == ["sum", "max", "min"]
    assert [each.op for each in collectives(after)] == ["min", "sum", "max"]


def test_a_move_against_a_dependency_is_refused():
    with pytest.raises(PassError, match="one depends on the other"):
        apply_passes(
            lambda graph, ctx: ctx.move(ctx.collectives()[1], before=ctx.collectives()[0]),
            program,
            X,
        )


def test_replace_records_what_the_new_collective_stands_for():
    def in_half(graph, ctx):
        old = ctx.collectives()[1]
        with graph.inserting_before(graph.output_node()):
            half = graph.call_function(aten._to_copy.default, (old.input,), {"dtype": torch.half})
            start = graph.call_function(c10d.all_reduce.default, (half, old.op, old.group))
            wait = graph.call_function(c10d.wait_tensor.default, (start,))
            ctx.replace(
                old, graph.call_function(aten._to_copy.default, (wait,), {"dtype": old.dtype})
            )

    last = collectives(apply_passes(in_half, program, X).after)[-1]
    assert (last.dtype, last._origin.indices, last._origin.changed_by) == (
        torch.half,
        (1,),
        ("in_half",),
    )


def test_losing_a_wait_is_a_pass_error():
    def impatient(graph, ctx):
        first = ctx.collectives()[0]
        first.wait.replace_all_uses_with(first.node)

    with pytest.raises(PassError, match="only its wait may read it"):
        apply_passes(impatient, program, X)


def compile_with(*observers, passes="default"):
    torch._dynamo.reset()
    HookRegistry(passes, instruments=observers).compile(program)(X)


def test_a_tracer_runs_even_when_the_cache_is_warm():
    compile_with()
    for _ in range(2):
        calls = []
        compile_with(
            lambda graph, info, is_before, calls=calls: calls.append((info.name, is_before))
        )
        assert calls == [
            (name, b) for name in ("merge", "bucket", "same_host", "overlap") for b in (True, False)
        ]


def test_bisect_and_statistics():
    compile_with(instruments.Bisect(3), statistics := instruments.Statistics())
    assert list(statistics.seconds) == ["merge", "bucket", "same_host"]
    assert "3 routed" in str(statistics)


def test_printing():
    def reorder(graph, ctx):
        ctx.move(ctx.collectives()[2], before=ctx.collectives()[0])

    def titles(when, **filters):
        compile_with(
            instruments.PrintGraphs(when, file=(file := io.StringIO()), **filters),
            passes=[reorder, "merge"],
        )
        return [
            line[2:].split(":")[0] for line in file.getvalue().splitlines() if line.startswith("#")
        ]

    assert titles("change") == ["after reorder"]
    assert titles("both", passes=["merge"]) == ["before merge", "after merge"]
    assert titles("before", ranks=[1]) == []


def test_an_instrument_hears_of_a_failure(tmp_path):
    class Witness:
        def failed(self, graph, info):
            self.info = info

    with pytest.raises(PassError) as caught:
        HookRegistry(
            [lambda graph, ctx: 1 / 0], instruments=[witness := Witness()], dump_dir=tmp_path
        ).compile(program)(X)
    assert witness.info.error is caught.value


def test_no_graph_is_printed_unless_asked(monkeypatch):
    printed = []
    monkeypatch.setattr(text, "_line", printed.append)
    compile_with()
    assert not printed
    compile_with(instruments.PrintGraphs(file=io.StringIO()))
    assert printed
