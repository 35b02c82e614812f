"""The rules of docs/architecture.md on who may use what."""

import ast
import graphlib
import importlib
import re
from collections import defaultdict

import pytest

import comms
import disthooks
from disthooks import pipeline
from tests.helpers import ROOT


def modules(*folders):
    """The syntax tree of each, by its dotted name."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_bytes()
        )
        for path in paths
    }


SOURCE = modules("comms", "disthooks")


def imports(tree):
    """(module, name or None) for each import of ours, also inside functions and type checks."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.name, None) for each in node.names if each.name in SOURCE)
        elif isinstance(node, ast.ImportFrom) and node.module in SOURCE:
            for each in node.names:
                path = f"{node.module}.{each.name}"
                yield (path, None) if path in SOURCE else (node.module, each.name)


def cycle_in(source, depth):
    """Between files, or between the folders and files that lie `depth` levels down."""
    needs = defaultdict(set)
    for name, tree in source.items():
        for module, _ in imports(tree):
            user, used = (".".join(each.split(".")[:depth]) for each in (name, module))
            needs[user] |= {used} - {user}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [1, 2, 3, None])
def test_no_import_runs_in_a_circle(depth):
    source = dict(SOURCE)
    assert cycle_in(source, depth) is None
    source["comms.text"] = ast.parse("def late():\n    from disthooks.driver import runner")
    assert cycle_in(source, depth)


def private_uses(tree, own_package=None):
    public = [getattr(package, name) for package in (comms, disthooks) for name in package.__all__]
    for module, name in imports(tree):
        item = importlib.import_module(module)
        item = getattr(item, name) if name else item
        is_public = item in (comms, disthooks) or any(item is each for each in public)
        if not is_public and not (own_package and module.startswith(own_package)):
            yield f"{module}.{name}"
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        owner = ast.unparse(node.value)
        if owner in ("comms", "disthooks"):
            if node.attr not in importlib.import_module(owner).__all__:
                yield ast.unparse(node)
        elif re.match("_[^_]", node.attr) and not re.fullmatch(r"self|aten|torch(\.\w+)*", owner):
            yield ast.unparse(node)
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    yield from (text for text in texts if str(text).startswith("disthooks_"))  # our keys in `meta`


def test_our_passes_and_examples_use_only_public_names():
    for name, tree in modules("disthooks/passes", "launch").items():
        own = "disthooks.passes" if name.startswith("disthooks") else None
        assert not list(private_uses(tree, own)), name


@pytest.mark.parametrize(
    "line",
    [
        "collective._spec.size",
        "from disthooks.graph import order",
        "from disthooks.graph.collectives import find_collectives",
        "comms.job.state.current()",
        "node.meta['disthooks_origins']",
    ],
)
def test_a_private_use_would_be_found(line):
    assert list(private_uses(ast.parse(line)))


def test_comms_knows_no_pass():
    """`same_host` is also the name of a route, which exported programs hold."""
    for name, tree in modules("comms").items():
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        assert not texts & (pipeline.BUILT_IN.keys() - {"same_host"}), name


def test_one_module_reads_the_frames_of_other_threads():
    readers = {name for name, tree in SOURCE.items() if "_current_frames" in ast.unparse(tree)}
    assert readers == {"comms.frames"}


def test_the_readers_of_dumps_need_no_torch():
    """Nor do the modules of `comms` that they share, which they import only for type checks."""
    shared = set()
    for name, tree in modules("disthooks/dump").items():
        typing_only = {
            module
            for node in tree.body
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            for module, _ in imports(ast.Module(node.body, []))
        }
        others = {m for m, _ in imports(tree) if not re.match(r"disthooks\.(dump|errors)", m)}
        assert others <= typing_only, name
        shared |= {name, *others}
    for name in shared:
        assert not re.search(r"^\s*(import|from) torch", ast.unparse(SOURCE[name]), re.M), name
        assert name.startswith("disthooks") or not list(imports(SOURCE[name])), name


@pytest.mark.parametrize(
    ("name", "lines"), [("nan_guard", 30), ("ring_all_gather", 70), ("power_sgd", 100)]
)
def test_the_example_passes_are_short(name, lines):
    assert len((ROOT / "launch" / f"{name}.py").read_text().splitlines()) < lines
