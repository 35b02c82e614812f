"""The part of `doctor` that needs several ranks: their hosts, their links, and what to run."""

import functools
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

import comms
from comms import fbgemm
from comms.dispatch.communicator import communicator_for
from comms.text import name_ranks
from comms.transport.speeds import rate_text, time_link, usual_bucket

_MOST_HOSTS_SHOWN = 8


class Trials:
    """All ranks run each check together."""

    def __init__(self, world: comms.World) -> None:
        self._world = world
        self._communicator = communicator_for(world.group("dp").group_name, world.device.type)
        self._links = self._communicator.links

    def checks(self) -> list[tuple[str, Callable[[], str]]]:
        return [
            ("hosts", self._hosts),
            (dist.get_backend(), lambda: self._trial(_through_backend)),
            ("same host", self._same_host),
            ("int8", self._int8),
            ("within a host", self._within_a_host),
            ("link", self._link),
            ("pipeline", self._pipeline),
        ]

    def _hosts(self) -> str:
        hosts = self._links.lanes.hosts
        shown = "; ".join(map(name_ranks, hosts[:_MOST_HOSTS_SHOWN]))
        return f"{len(hosts)}: {shown}{'; ...' * (len(hosts) > _MOST_HOSTS_SHOWN)}"

    def _trial(self, all_reduce: Callable[[torch.Tensor], torch.Tensor]) -> str:
        world = self._world
        value = torch.full((1024,), world.rank + 1.0, device=world.device)
        all_reduce(value)
        started = time.perf_counter()
        total = float(all_reduce(value)[0])
        micros = (time.perf_counter() - started) * 1e6
        if abs(total / (world.size * (world.size + 1) / 2) - 1) > 0.02:
            raise RuntimeError(f"an all-reduce gave {total}")
        return f"an all-reduce of 4 KiB took {micros:.0f} us"

    def _same_host(self) -> str:
        result, links = self._trial(comms.all_reduce), self._links
        if links.shared_memory or (links.gloo and links.hierarchy):
            return result
        return f"these ranks share no memory; on the backend, {result}"

    @functools.cached_property
    def _all_have_fbgemm(self) -> bool:
        usable = torch.ones(1, device=self._world.device)
        try:
            fbgemm.kernels(gpu=not usable.is_cpu)
        except ImportError:
            usable.zero_()
        return float(_through_backend(usable)) == self._world.size

    def _int8(self) -> str:
        if not self._all_have_fbgemm:
            return "not tried, as a rank lacks FBGEMM"
        return self._trial(lambda value: comms.all_reduce(value, codec="int8"))

    def _within_a_host(self) -> str:
        links, device, finish = self._links, self._world.device, self._communicator.finish
        wire = links.hierarchy.near if links.hierarchy else links.shared_memory
        if not wire:
            return "no separate path, so all goes over the link"
        rate = torch.tensor(torch.inf, device=device)
        if wire.size > 1:
            rate.fill_(time_link(wire, wire, finish, device, usual_bucket(device)))
        dist.all_reduce(rate, dist.ReduceOp.MIN)
        return f"an all-reduce runs at {rate_text(float(rate))}"

    def _link(self) -> str:
        if not (speeds := self._links.speeds(same_host=True)):
            return "none is needed"
        codec = f"; int8 keeps up with {rate_text(speeds.codec)}" if self._all_have_fbgemm else ""
        return f"an all-reduce runs at {rate_text(speeds.link)}{codec}"

    def _pipeline(self) -> str:
        speeds = self._links.speeds(same_host=True)
        if speeds and not self._all_have_fbgemm:
            return "default. Install FBGEMM on all ranks to see whether int8 pays"
        if not (speeds and speeds.favour_encoding(torch.float32)):
            return "default"
        return "default,compress:codec=auto:phase=backward  (lossy: gradients travel as int8)"


def _through_backend(value: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := value.clone())
    return total
