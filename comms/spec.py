"""How one collective is to be carried: the `spec` argument of the `comms` ops."""

import functools
from dataclasses import dataclass, fields

from torch import Tensor

from comms.agreement.plan import Entry

# Those that a graph can hold.
KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "permute")
# In these, each rank has its own number of bytes for each peer. The last two are only ever plain.
EXCHANGES = ("all_to_all", "permute", "gather", "scatter")


@dataclass(frozen=True)
class Spec:
    """Travels as `key=value` text, so that a new field never changes an op's schema."""

    kind: str
    group: str
    size: int  # ranks in the group
    device: str = "cpu"
    op: str = ""
    route: str = "backend"  # or "same_host"
    codec: str = ""
    min_bytes: int = 0  # smaller messages skip the codec
    tag: int = 0  # 0 where ranks are not checked. Any other value only makes the text unique.
    donated: int = 0  # a bit for each input that the op may keep, and overwrite
    recorded: int = 0  # 1 in a program that is to be recorded into CUDA graphs
    # 1 if an op with side effects runs between its start and its wait. Peers may need that first.
    asynchronous: int = 0
    # For data_parallel: the gradients that it depends on, like "3+4". It runs only if one of them
    # is to be averaged in this backward pass.
    slots: str = ""
    direct: int = 0  # 1 if its inputs are those gradients, and its results their averages
    of_differences: int = 0  # 1 for a gather that adds its results to the tensors that it is given
    root: int = -1  # of a graph's broadcast: its place in the group
    to: str = ""  # of a permute: the place that each rank sends to, like "1+2+0"

    @functools.cached_property
    def targets(self) -> tuple[int, ...]:
        return tuple(int(place) for place in self.to.split("+") if place)

    @property
    def action(self) -> str:
        """Its op, its root or its targets, as the `op` of an entry has them."""
        if self.root >= 0:
            return f"with root {self.root}"
        return f"to {list(self.targets)}" if self.to else self.op

    @functools.cached_property
    def slot_numbers(self) -> tuple[int, ...]:
        return tuple(int(slot) for slot in self.slots.split("+") if slot)

    def __str__(self) -> str:
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        return ",".join(f"{field.name}={value}" for field, value in pairs if value != field.default)


def spec_of(entry: Entry, size: int, example: Tensor) -> Spec:
    """The spec of a checked collective outside a graph. A graph derives its entries from specs."""
    how = (entry.op, entry.route, entry.codec, entry.min_numel * example.itemsize)
    return Spec(entry.kind, entry.group, size, example.device.type, *how, tag=entry.tag or 1)


@functools.lru_cache(maxsize=16384)
def parse_spec(text: str) -> Spec:
    types = {field.name: field.type for field in fields(Spec)}
    pairs = dict(pair.split("=", 1) for pair in text.split(","))
    if unknown := pairs.keys() - types.keys():
        raise ValueError(f"this program needs a newer disthooks, which knows {sorted(unknown)}")
    return Spec(**{key: types[key](value) for key, value in pairs.items()})  # type: ignore[operator]
