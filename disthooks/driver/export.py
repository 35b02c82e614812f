"""Runs a pipeline on an exported program."""

import dataclasses

from torch.export import ExportedProgram
from torch.fx import Node

from disthooks.driver.runner import Runner, Settings


def rewrite_exported(exported: ExportedProgram, settings: Settings) -> ExportedProgram:
    program = exported.run_decompositions({})  # Passes expect a graph without mutation.
    graph = program.graph
    runner = Runner(settings, graph, "export")
    runner.stage("pre")
    runner.stage("post")
    runner.finish()
    # The signature knows the graph's results by the names of their nodes.
    results = graph.output_node().args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
    program.graph_module.recompile()
    program.validate()
    return program
