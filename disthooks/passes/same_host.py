from dataclasses import dataclass

from torch.fx import Graph

from disthooks.context import PassContext
from disthooks.graph.collectives import respecify
from disthooks.passes.base import Pass


@dataclass(frozen=True)
class SameHost(Pass):
    """Let collectives bypass the network stack where their group lives on one host.

    A cached graph may run on other hosts, so whether it does is settled at its first run.
    """

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        for collective in ctx.collectives():
            if collective._spec.size > 1:
                respecify(collective, route="same_host")
                ctx.count("routed")
