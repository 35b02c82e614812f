"""Hooks in Inductor's slots. Graphs are matmuls, which need no C++ compiler."""

import copy
import operator
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

from disthooks import HookRegistry, PassError
from tests.helpers import graphs_compiled

aten = torch.ops.aten


def square(x):
    return x @ x


def step(function):
    function(torch.ones(2, 2, requires_grad=True)).backward(torch.ones(2, 2))


def recording(**options):
    hooks, seen = HookRegistry(**options), []
    for stage in ("pre", "post"):
        hooks.register(
            lambda graph, ctx: seen.append(f"{ctx.phase} {ctx.stage}"), name=stage, stage=stage
        )
    return hooks, seen


TRAINING = ["forward pre", "forward post", "backward pre", "backward post"]


def test_both_stages_of_every_phase():
    hooks, seen = recording()
    compiled = hooks.compile(
        square, mode="max-autotune-no-cudagraphs", options={"max_autotune": False}
    )
    step(compiled)
    compiled(torch.ones(2, 2))
    assert seen == [*TRAINING, "inference pre", "inference post"]
    step(torch.compile(square))
    assert len(seen) == 6


def test_a_snapshot_ignores_later_changes():
    hooks, seen = recording()
    loss = hooks.compile(square)(torch.ones(2, 2, requires_grad=True))
    hooks.unregister("post")
    loss.backward(torch.ones(2, 2))
    assert seen == TRAINING


def settings():
    modules = (config, torch._dynamo.config, torch._functorch.config)
    return [module.get_config_copy() for module in modules]


def test_install_reaches_a_backward_that_runs_after_remove_and_leaks_nothing():
    hooks, seen = recording()
    before = settings()
    with hooks.install():
        loss = torch.compile(lambda x: x @ x @ x)(torch.ones(2, 2, requires_grad=True))
    for _ in range(2):
        loss.backward(torch.ones(2, 2), retain_graph=True)
    assert seen == TRAINING
    step(hooks.compile(square))
    assert settings() == before


def test_a_lazy_backward_gets_the_hooks_of_its_forward():
    (hooks, seen), (later, later_seen) = recording(), recording()
    with hooks.install():
        loss = torch.compile(square)(torch.ones(2, 2, requires_grad=True))
    assert seen == TRAINING[:2]
    torch._dynamo.reset()
    with later.install(), ThreadPoolExecutor(1) as autograd:
        autograd.submit(loss.backward, torch.ones(2, 2)).result()
    assert (seen, later_seen) == (TRAINING, [])


def test_install_reaches_the_late_backward_of_another_backend_over_inductor():
    hooks, seen = recording()
    with hooks.install():
        compiled = torch.compile(square, backend=lambda *args: compile_fx(*args))
        loss = compiled(torch.ones(2, 2, requires_grad=True))
    loss.backward(torch.ones(2, 2))
    assert seen == TRAINING


@pytest.mark.parametrize("kind", ["module", "tensor"])
def test_install_with_compiled_autograd_and_a_backward_hook(kind):
    layer, x = torch.nn.Linear(2, 2, bias=False), torch.ones(2, 2, requires_grad=True)
    factors = [2]
    if kind == "module":
        layer.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2,))

    def forward(x):
        y = x @ torch.eye(2)
        if kind == "tensor":
            y.register_hook(lambda gradient: gradient * factors.pop())
        return layer(y)

    hooks, seen = recording()
    with hooks.install(), torch._dynamo.compiled_autograd._enable(torch.compile):
        torch.compile(forward, fullgraph=True)(x).backward(torch.ones(2, 2))
    torch.testing.assert_close(x.grad, 2 * torch.ones(2, 2) @ layer.weight)
    assert seen[:4] == [*TRAINING[:2], "inference pre", "inference post"]


def test_install_leaves_compiled_code_and_other_threads_alone(caplog):
    hooks, seen = recording()
    compiled = torch.compile(square)
    loss = compiled(torch.ones(2, 2, requires_grad=True))
    installed = hooks.install()
    loss.backward(torch.ones(2, 2))
    step(compiled)
    thread = threading.Thread(target=step, args=(torch.compile(lambda x: x @ x.T),))
    thread.start()
    thread.join()
    installed.remove()
    installed.remove()
    assert not seen
    assert "the installed hooks never ran" in caplog.text


def test_install_reaches_what_compiles_on_autograds_thread(tmp_path):
    hooks, seen = recording()

    def backward_on_a_thread(function, compile=torch.compile):
        """As on a GPU. Reentrant checkpointing compiles the training graphs only in backward."""
        x = torch.ones(2, 2, requires_grad=True)
        loss = checkpoint(compile(function), x, use_reentrant=True).sum()
        autograd.submit(loss.backward).result()
        assert x.grad is not None

    with ThreadPoolExecutor(1) as autograd:
        backward_on_a_thread(lambda x: x.T @ x, HookRegistry().compile)
        for _ in range(2):  # The thread outlives an installation, and must not hold on to it.
            with hooks.install():
                torch._dynamo.reset()
                backward_on_a_thread(square)
            backward_on_a_thread(lambda x: x @ x.T)
            assert seen == ["inference pre", "inference post", *TRAINING]
            hooks, seen = recording(dump_dir=tmp_path)
        assert autograd.submit(lambda: config.post_grad_custom_post_pass).result() is None


def test_a_mode_that_runs_no_passes_is_named(caplog):
    hooks, seen = recording()
    with pytest.raises(RuntimeError, match="use_post_grad_passes is off"):
        step(hooks.compile(square, mode="lite"))
    with hooks.install():
        step(torch.compile(square, mode="lite"))
    assert not seen
    assert "use_post_grad_passes is off" in caplog.text


def test_compile_works_from_another_thread():
    hooks, seen = recording()
    thread = threading.Thread(target=step, args=(hooks.compile(square),))
    thread.start()
    thread.join()
    assert seen == TRAINING


class Theirs(CustomGraphPass):
    def __init__(self):
        self.runs = 0

    def __call__(self, graph):
        self.runs += 1

    def uuid(self):
        return "theirs"

    def __deepcopy__(self, memo):
        return self


def test_other_libraries_passes_keep_running():
    hooks, seen = recording()
    everywhere, here = Theirs(), Theirs()
    compiled = hooks.compile(square, options={"post_grad_custom_post_pass": here})
    with config.patch(post_grad_custom_post_pass=everywhere):
        step(compiled)
        with hooks.install():
            step(torch.compile(lambda x: x @ x.T))
        assert config.post_grad_custom_post_pass is everywhere
    assert (everywhere.runs, here.runs, seen) == (4, 2, TRAINING * 2)


@pytest.mark.parametrize("slot", ["post_grad_custom_pre_pass", "post_grad_custom_post_pass"])
def test_a_later_claim_on_a_slot_drops_neither_pass(slot):
    hooks, seen = recording()
    theirs = Theirs()
    with hooks.install():
        step(torch.compile(square, options={slot: theirs}))
    assert (theirs.runs, seen) == (2, TRAINING)


def test_installed_hooks_also_run_in_another_registrys_compile():
    outer, seen = recording()
    with outer.install():
        inner, inner_seen = recording()  # with hooks of the same names
        step(inner.compile(square))
    assert seen == inner_seen == TRAINING


def test_equal_registries_do_not_recompile():
    for _ in range(12):
        hooks = HookRegistry("default,bucket:max_mb=1")
        hooks.register(lambda graph, ctx: ctx.count("nothing"))
        hooks.compile(square)(torch.ones(2, 2))
    assert graphs_compiled() == 1


def test_what_a_hook_holds_is_never_copied():
    class Huge:
        def __deepcopy__(self, memo):
            raise MemoryError

        def __call__(self, graph, ctx):
            pass

    with HookRegistry([Huge()]).install():
        copy.deepcopy(config.get_config_copy())
        assert torch.compile(square)(torch.ones(2, 2)).sum() == 8


def the_matmul(graph):
    (node,) = graph.find_nodes(op="call_function", target=aten.mm.default)
    return node


def raises(graph, ctx):
    raise KeyError("oops")


def uses_before_defining(graph, ctx):
    next(iter(graph.nodes)).prepend(the_matmul(graph))


def changes_the_result(graph, ctx):
    node = the_matmul(graph)
    node.target, node.args = aten.sum.default, node.args[:1]


def adds_an_input(graph, ctx):
    with graph.inserting_before(the_matmul(graph)):
        graph.placeholder("extra")


def misfits(graph, ctx):
    with graph.inserting_before(node := the_matmul(graph)):
        node.update_arg(1, graph.call_function(aten.reshape.default, (node.args[1], [4, 1])))


@pytest.mark.parametrize(
    ("hook", "text"),
    [
        (raises, r"raised KeyError: 'oops' \(.*test_registry.py:\d+\)"),
        (uses_before_defining, "left a broken graph: .*before it has been defined"),
        (changes_the_result, r"result 0 was float32\[2, 2\], and is now float32\[\]"),
        (adds_an_input, "inputs changed"),
        (misfits, "left a broken graph"),
    ],
)
def test_pass_error(hook, text, tmp_path):
    with pytest.raises(
        PassError, match=rf"pass '{hook.__name__}' on rank 0, graph \d+ \(inference\).*{text}"
    ) as caught:
        HookRegistry([hook], dump_dir=tmp_path).compile(square)(torch.ones(2, 2))
    assert isinstance(caught.value.__cause__, KeyError if hook is raises else Exception)


@torch.library.custom_op("tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


@torch.library.custom_op("tests::times", mutates_args=())
def times(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * y


twice.register_fake(torch.empty_like)
times.register_fake(lambda x, y: torch.empty_like(x))


def test_metadata_is_kept_up():
    hooks, shapes = HookRegistry(), []

    @hooks.register
    def retarget(graph, ctx):
        (node,) = graph.find_nodes(op="call_function", target=torch.ops.tests.twice.default)
        with graph.inserting_before(node):
            halves = graph.call_function(aten.split.Tensor, (node.args[0], 1))
            row = graph.call_function(operator.getitem, (halves, 0))
        node.target, node.args = torch.ops.tests.times.default, (node.args[0], row)

    hooks.register(
        lambda graph, ctx: shapes.extend(
            n.meta["val"].shape for n in graph.nodes if n.target is operator.getitem
        )
    )
    assert hooks.compile(lambda x: twice(x))(torch.full((2, 2), 3.0)).tolist() == [[9, 9]] * 2
    assert shapes == [(1, 2)]
