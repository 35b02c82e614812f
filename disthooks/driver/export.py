"""Runs a pipeline on an exported program."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Graph, Node

from comms.text import warn_once
from disthooks.compat import tracing
from disthooks.driver.runner import Runner, Settings

_MODULES = "nn_module_stack"


def rewrite_exported(exported: ExportedProgram, settings: Settings) -> ExportedProgram:
    """The program after the passes. If that could not replace it, `exported` with a warning."""
    names = {*exported.graph_signature.user_inputs, *exported.graph_signature.user_outputs}
    if _has_subclass(node for node in exported.graph.nodes if node.name in names):
        return _unchanged(
            exported, "PyTorch cannot unwrap a tensor subclass that it takes or gives"
        )
    try:
        # Passes expect a graph of plain tensors, without mutation.
        program = exported.run_decompositions(_decompositions(exported))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        return _unchanged(exported, f"PyTorch cannot make it a graph of plain tensors ({cause})")
    before = _preserved_calls(program)
    _run_passes(program, settings)
    for name, nodes in sorted(_preserved_calls(program).items()):
        if nodes != before[name]:
            return _unchanged(exported, f"they would change {name}, whose signature is preserved")
    return program


def _decompositions(exported: ExportedProgram) -> dict[Any, Any]:
    """A tensor subclass, such as DTensor, may know only the ops that a composite op is made of."""
    return tracing.composite_ops() if _has_subclass(exported.graph.nodes) else {}


def _has_subclass(nodes: Iterable[Node]) -> bool:
    values = tracing.leaves([node.meta.get("val") for node in nodes])
    return any(map(tracing.is_wrapper_subclass, values))


def _unchanged(exported: ExportedProgram, reason: str) -> ExportedProgram:
    warn_once(f"export returns a program with no passes and no check, because {reason}")
    return exported


def _run_passes(program: ExportedProgram, settings: Settings) -> None:
    """Runs the passes, and updates the names of nodes in the program's signatures."""
    graph, output = program.graph, program.graph.output_node()
    results, nodes = output.args[0], {node.name: node for node in graph.nodes}
    stack: Any = next((node.meta[_MODULES] for node in graph.nodes if _MODULES in node.meta), {})
    signatures = [entry.signature for entry in program.module_call_graph if entry.signature]
    places = [
        (arguments, index)
        for signature in signatures
        for arguments in (signature.inputs, signature.outputs)
        for index, argument in enumerate(arguments)
        if argument.name in nodes
    ]
    # While they count as results, passes keep the values that go into and out of submodules.
    output.args = ((*results, *(nodes[arguments[index].name] for arguments, index in places)),)
    runner = Runner(settings, graph, "export")
    runner.stage("pre")
    runner.stage("post")
    runner.finish()
    results, kept = output.args[0][: len(results)], output.args[0][len(results) :]
    output.args = (results,)
    for (arguments, index), node in zip(places, kept, strict=True):
        arguments[index] = dataclasses.replace(arguments[index], name=node.name)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
    _place_in_modules(graph, dict(itertools.islice(stack.items(), 1)))
    program.graph_module.recompile()
    program.validate()


def _place_in_modules(graph: Graph, outermost: dict[str, Any]) -> None:
    """`unflatten` needs a module for each node, and the nodes of a module's call side by side.

    So new nodes go to the outermost module, and so does the rest of a call that they interrupt.
    """
    running: dict[str, Any] = {}
    ended: set[str] = set()
    for node in (node for node in graph.nodes if node.op not in ("placeholder", "output")):
        stack = node.meta.get(_MODULES) or outermost
        node.meta[_MODULES] = stack = dict(stack if ended.isdisjoint(stack) else outermost)
        ended |= running.keys() - stack.keys()
        running = stack


def _preserved_calls(program: ExportedProgram) -> dict[str, list[Node]]:
    """The nodes of each module that `preserve_module_call_signature` names."""
    preserved = {entry.fqn for entry in program.module_call_graph if entry.fqn and entry.signature}
    calls: dict[str, list[Node]] = {name: [] for name in preserved}
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        for name in preserved & {path for path, _ in node.meta.get(_MODULES, {}).values()}:
            calls[name].append(node)
    return calls
