from dataclasses import dataclass

from torch.fx import Graph

from disthooks.context import PassContext
from disthooks.pass_base import Pass


@dataclass(frozen=True)
class SameHost(Pass):
    """Let the ranks of a host work together, so that each byte leaves it once or not at all.

    A cached graph may run on other hosts, so which ranks share one is settled at its first run.
    """

    def apply(self, graph: Graph, ctx: PassContext) -> None:
        for collective in ctx.collectives():
            if collective.group_size == 1:
                ctx.skip(collective, "its group has one rank")
            elif "same_host" in collective.options:
                ctx.skip(collective, "an earlier pass has set its route")
            else:
                ctx.update(collective, same_host=True)
                ctx.count("routed")
