"""Passes that were written for Inductor: a `CustomGraphPass` or a `PatternMatcherPass`."""

from typing import Any

from torch.fx import Graph

from disthooks.compat import tracing
from disthooks.compat.private_inductor import V, custom_graph_pass, pattern_matcher

GraphPass: Any = custom_graph_pass.CustomGraphPass
PatternPass: Any = pattern_matcher.PatternMatcherPass
_INFERENCE_AWARE = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())


def is_inference_aware(hook: object) -> bool:
    return isinstance(hook, _INFERENCE_AWARE)


def call(hook: Any, graph: Graph, phase: str) -> None:
    """Calls the pass as Inductor would."""
    if is_inference_aware(hook):
        hook(graph, is_inference=phase in ("inference", "export"))
    else:
        hook(graph)


def match(patterns: Any, graph: Graph) -> int:
    """Returns the number of matches. Outside a compilation, no fake mode is set for the matcher."""
    with V.set_fake_mode(tracing.fake_mode_of(graph)):
        return int(patterns.apply(graph))
