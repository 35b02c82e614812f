"""launch/multi_node.sh, with a network namespace for each node."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

from launch.bench import link
from tests.helpers import ROOT, cpu_only, environment

SCRIPT = """
import torch, disthooks
from comms.dispatch.communicator import communicator_for
from tests.helpers import all_reduce

world = disthooks.init_comms({"node": 2, "local": 2})
names = [world.group(name).group_name for name in ("node", "local")]
step = disthooks.HookRegistry().compile(lambda x: [all_reduce(x, group=g) for g in (*names, "0")])
totals = [int(total) for total in step(torch.tensor([10.0**world.rank]))]
links = [communicator_for(name, "cpu").links for name in (*names, "0")]
shared = ["all" if each.shared_memory else "host" if each.hierarchy else "no" for each in links]
print(f"{world.rank} {totals} {shared}\\n", end="", flush=True)
"""


@cpu_only
def test_two_nodes_of_two_ranks_share_memory_only_within_a_node(tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    env = environment(NODES=2, RANKS_PER_NODE=2, MASTER_ADDR=link.ADDRESSES[0])
    env |= {"GLOO_SOCKET_IFNAME": link.INTERFACE}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    with contextlib.ExitStack() as stack:
        try:
            prefixes = stack.enter_context(link.slow_link())
        except link.NoLink as reason:
            pytest.skip(str(reason))
        nodes = []
        for index, prefix in enumerate(prefixes):
            command = [*prefix, ROOT / "launch/multi_node.sh", script]
            options = {"env": env | {"NODE_RANK": str(index)}, "stdout": subprocess.PIPE}
            nodes.append(stack.enter_context(subprocess.Popen(command, text=True, **options)))
            stack.callback(nodes[-1].terminate)
        lines = [line for node in nodes for line in node.communicate(timeout=300)[0].splitlines()]
    assert [node.returncode for node in nodes] == [0, 0]
    assert sorted(lines) == [
        "0 [101, 11, 1111] ['no', 'all', 'host']",
        "1 [1010, 11, 1111] ['no', 'all', 'host']",
        "2 [101, 1100, 1111] ['no', 'all', 'host']",
        "3 [1010, 1100, 1111] ['no', 'all', 'host']",
    ]
