"""Data-dependent sizes stay in a graph only where that gains a collective, and compiles."""

import contextlib
import logging

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from comms.compat import group_named
from disthooks import HookRegistry, PassError
from disthooks.compat import tracing
from tests.helpers import all_reduce, all_to_all, cache_hits, graphs_compiled

pytestmark = [pytest.mark.usefixtures("fake_groups"), pytest.mark.slow]
LABELS = torch.tensor([0, -100, 1, 2, -100, 3])
FELL_BACK = "does not compile with its data-dependent sizes in the graph"


def registry(*hooks, **options):
    """The fake groups have no peers to check with."""
    return HookRegistry(list(hooks), check_ranks=False, **options)


@pytest.fixture(params=["compile", "install"])
def hooked(request):
    """Gives a registry's `torch.compile`, in each of the two ways."""
    with contextlib.ExitStack() as stack:

        def compiler(hooks=None):
            hooks = hooks or registry()
            if request.param == "compile":
                return hooks.compile
            stack.close()
            stack.enter_context(hooks.install())
            return torch.compile

        yield compiler


def graphs(compile_, function, **options):
    """How many graphs a new process compiles. Results and gradients must be the eager ones."""
    torch._dynamo.reset()
    before, results = graphs_compiled(), []
    for each in (compile_(function, **options), function):
        x = torch.linspace(-1, 2, 24).view(6, 4).requires_grad_()
        output = each(x, LABELS)
        if output.requires_grad:
            output.sum().backward()
        results.append((output, x.grad))
    torch.testing.assert_close(*results)
    return graphs_compiled() - before


def traced_graphs(function):
    """Stock's count, which its backend does not change."""
    return graphs(torch.compile, function, backend="eager")


def lone_sum(x):
    return all_reduce(x.detach(), group="lone")


def select_then_reduce(x, labels):
    rows = (x @ x.T)[labels != -100]
    return rows + lone_sum(rows)


def masked_loss(x, labels):
    return F.cross_entropy(x[labels != -100], labels[labels != -100])


def reduce_then_select(x, labels):
    return (x + lone_sum(x))[labels != -100] * 2


def loop_over_selection(x, labels):
    x = x + lone_sum(x)
    for row in (labels == -100).nonzero():
        x = x + row
    return x * 2


def scale_by_item(x, labels):
    return (x + 1) * x.detach().max().item()


@pytest.mark.parametrize(
    "function", [masked_loss, reduce_then_select, loop_over_selection, scale_by_item]
)
def test_a_frame_that_gains_no_collective_breaks_as_stock_does(function, hooked, caplog):
    assert graphs(hooked(), function) == traced_graphs(function)
    assert FELL_BACK not in caplog.text


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: (x.sum() > 0).item(),
        lambda x: int(x.mean().item() * 7),
        lambda x: max(1.0, (x.sum() * torch.nan).item()),
    ],
    ids=["bool", "truncated", "nan"],
)
def test_floats_and_bools_are_not_captured(scale, hooked):
    def function(x, labels):
        scaled = x * scale(x.detach())
        return scaled + lone_sum(scaled)

    assert graphs(hooked(), function) == traced_graphs(function)


@pytest.mark.parametrize("reduces", [False, True])
def test_an_integer_that_is_read_from_an_input(reduces, hooked):
    def function(x, count):
        loss = x.sum() / count.item()
        return loss, lone_sum(loss) if reduces else loss.detach()

    compiled = hooked()(function)
    for count in map(torch.tensor, (3, 4)):
        x = torch.ones(6, requires_grad=True)
        torch.testing.assert_close(compiled(x, count), function(x, count))


def inside_a_checkpoint(x, labels):
    rows = (x @ x.T)[labels != -100]
    return checkpoint(lambda rows: rows + lone_sum(rows), rows, use_reentrant=False)


@pytest.mark.parametrize("function", [select_then_reduce, inside_a_checkpoint])
def test_a_later_collective_keeps_one_graph_cold_and_warm(function, hooked):
    assert traced_graphs(function) > 1
    assert [graphs(hooked(), function) for _ in range(2)] == [1, 1]
    assert cache_hits() == 1 or function is inside_a_checkpoint


def test_a_collective_that_dtensor_will_insert_counts():
    mesh = dist.DeviceMesh.from_group(group_named("lone"), "cpu")

    def function(x, labels):
        total = DTensor.from_local(x.detach() * (labels > 0).sum().item(), mesh, [Partial()])
        return total.full_tensor() + 1

    assert graphs(registry().compile, function) == 1


def test_a_captured_graph_can_be_retained():
    x = torch.ones(6, 4, requires_grad=True)

    def function(x):
        return select_then_reduce(x.sin().exp(), LABELS).sin().sum()

    loss = registry().compile(function)(x)
    gradients = [torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)]
    torch.testing.assert_close(gradients, [torch.autograd.grad(function(x), x)] * 2)
    assert graphs_compiled() == 1


def test_inside_ddp(hooked):
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return select_then_reduce(super().forward(x), labels)

    def in_ddp(model):
        ddp = DistributedDataParallel(hooked()(model), process_group=group_named("lone"))
        ddp.register_comm_hook(None, noop_hook)  # DDP's own hook needs a real group.
        return ddp

    assert graphs(in_ddp, Model(4, 4)) == 1


def test_a_backward_hook_under_compiled_autograd(hooked):
    factors = [2]

    def function(x, labels):
        y = x + 1
        y.register_hook(lambda gradient: gradient * factors[0])
        return select_then_reduce(y, labels)

    x, compiled = torch.ones(6, 4, requires_grad=True), hooked()(function)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        compiled(x, LABELS).sum().backward()
    torch.testing.assert_close((x.grad,), torch.autograd.grad(function(x, LABELS).sum(), x))


def test_the_option_turns_capturing_off(hooked):
    compile_ = hooked(registry(capture_data_dependent=False))
    assert graphs(compile_, select_then_reduce) == traced_graphs(select_then_reduce)


@torch.library.custom_op("tests::needs_known_size", mutates_args=())
def needs_known_size(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@needs_known_size.register_fake
def _(x):
    if not isinstance(x.shape[0], int):
        raise TypeError("the size must be an int")
    return torch.empty_like(x)


def test_a_failure_in_tracing(hooked, caplog):
    def function(x, labels):
        return lone_sum(needs_known_size((x.detach() + 1)[labels != -100]))

    with caplog.at_level(logging.INFO, "disthooks"):
        assert graphs(hooked(), function) == traced_graphs(function)
    assert "without capturing: TorchRuntimeError" in caplog.text


def test_a_failure_in_aot_autograd(hooked):
    mesh = dist.init_device_mesh("cpu", (4,))

    def function(x, labels):
        splits = (labels[:1] + 6).tolist()
        rows = all_to_all(x.detach(), splits, splits, "lone")
        viewed = DTensor.from_local(rows, mesh, [Replicate()], run_check=False).view(-1, 2, 2)
        return viewed.to_local().new_ones(())  # What a fake group delivers is arbitrary.

    graphs(hooked(), function)


class RefusesCapturedSizes(CustomGraphPass):
    """Stands for a bug of Inductor's."""

    def __init__(self, phase):
        self.phase = phase

    def __call__(self, graph):
        captured = any(tracing.unbacked_symbols(node)[1] for node in graph.nodes)
        if captured and tracing.phase() == self.phase:
            raise AssertionError("u6 -> u0")

    def uuid(self):
        return self.phase


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failure_in_inductor_cold_and_warm(phase, hooked, caplog):
    with torch._inductor.config.patch(post_grad_custom_post_pass=RefusesCapturedSizes(phase)):
        counts = [graphs(hooked(), select_then_reduce) for _ in range(2)]
    assert counts == [traced_graphs(select_then_reduce)] * 2
    assert cache_hits()
    assert caplog.text.count(FELL_BACK) == 1


def test_a_masked_loss_that_is_then_reduced(hooked):
    def function(x, labels):
        loss = masked_loss(x, labels)
        return loss + lone_sum(loss)

    graphs(hooked(), function)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("cached", [True, False])
def test_a_pass_error_is_no_reason_to_fall_back(phase, cached, hooked, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    hooks = registry()

    @hooks.register(cache_key=phase)
    def hook(graph, ctx):
        RefusesCapturedSizes(phase)(graph)

    with (
        torch._inductor.config.patch(fx_graph_cache=cached),
        pytest.raises(RuntimeError, match="pass 'hook' on rank 0") as caught,
    ):
        graphs(hooked(hooks), select_then_reduce)
    assert isinstance(caught.value, PassError) or not cached


def test_the_users_own_choice_stands(hooked):
    compile_ = hooked()
    assert graphs(compile_, reduce_then_select, fullgraph=True) == 1
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert graphs(compile_, reduce_then_select) == 1
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert graphs(compile_, select_then_reduce) == traced_graphs(select_then_reduce)
    options = {"post_grad_custom_post_pass": RefusesCapturedSizes("forward")}
    with pytest.raises(RuntimeError, match="u6 -> u0"):
        graphs(compile_, select_then_reduce, fullgraph=True, options=options)


def test_no_flag_is_on_outside_the_compiler(hooked):
    seen = []

    @torch.compiler.disable
    def look():
        seen.append(torch._dynamo.config.capture_scalar_outputs)
        seen.append(torch._functorch.config.force_non_lazy_backward_lowering)

    def function(x, labels):
        rows = select_then_reduce(x, labels)
        look()
        return rows

    graphs(hooked(), function)
    look()
    assert seen == [False] * 6


def test_other_compilations_are_left_alone():
    stock = traced_graphs(select_then_reduce)
    with registry().install():
        assert traced_graphs(select_then_reduce) == stock
        graphs(torch.compile, select_then_reduce)
    assert graphs(torch.compile, select_then_reduce) == stock
