"""What the ops do: announce a plan, start a collective, wait for it."""

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from comms import compat, session
from comms.agreement.plan import ABANDONED, GAPS, Entry, Segment
from comms.codecs import buffers, codec_named
from comms.lane import Lane
from comms.spec import Spec, parse_spec
from comms.text import log
from comms.transport import custom_all_reduce
from comms.transport.base import Outcome, Transport, Wire
from comms.transport.compressed import Compressed
from comms.transport.same_host import REDUCERS

_groups = compat.groups
_lanes: dict[tuple[str, str], Lane] = {}
_routes: dict[str, "Route"] = {}
_plans: dict[str, list[tuple[Segment, Lane]]] = {}
_sessions_seen: weakref.WeakSet[session.Session] = weakref.WeakSet()
ever_used = False


def lane_for(group_name: str, device: str) -> Lane:
    global ever_used
    ever_used = True
    current = session.current()
    if current not in _sessions_seen:
        _sessions_seen.add(current)
        current.on_close += [_lanes.clear, _routes.clear, _plans.clear, buffers.release]
    group = compat.group_named(group_name)
    lane = _lanes.get((group_name, device))
    if lane is None or lane.group() is not group:
        lane = _lanes[group_name, device] = Lane(current, group, device)
    return lane


def announce(segment: Segment, lane: Lane, sizes: Sequence[int]) -> None:
    ledger = lane.ledger
    # Tested here first, since a call would cost a small all-reduce too much.
    left = ledger.interrupted or ledger.cursor != ledger.head[0]
    if left and _resumes(segment, lane, sizes):
        return
    if ledger.announce(segment, sizes) and lane.session.monitor:
        lane.session.monitor.nudge()
    if segment.entries[0].kind in GAPS:  # No op follows that could wait for the vote.
        ledger.cursor += 1
        if ledger.cursor <= ledger.gate:
            lane.await_vote(ledger.cursor - 1)


def _resumes(segment: Segment, lane: Lane, sizes: Sequence[int]) -> bool:
    """After an exception. A retry takes up what was announced, if none of it has started.

    Otherwise nothing more runs on the group until all its ranks say that they skipped the same.
    """
    ledger = lane.ledger
    ledger.replayed |= compat.may_replay_cuda_graphs()
    if not ledger.was_left():
        return False
    if (last := ledger.unstarted()) and (last[0].entries, [*last[1]]) == (
        segment.entries,
        [*sizes],
    ):
        return True
    gap = Entry(ABANDONED, segment.group, numel=ledger.cursor)
    ledger.interrupted, ledger.cursor = False, ledger.head[0]
    announce(Segment([gap], segment.group), lane, ())
    return False


def check(plan: str, sizes: Sequence[int], narrow: Callable[[Segment], Segment | None]) -> None:
    """`narrow` leaves out the gradients that are not averaged this time."""
    known = _plans.get(plan)
    if known is None or known[0][1].group() not in _groups():
        whole = Segment.from_text(plan)
        known = _plans[plan] = [(each, lane_for(each.group, "")) for each in whole.by_group()]
        if whole.summary:
            log.info("first run of a graph: %s", whole.summary, extra={"plan": whole.summary})
    for segment, lane in known:
        if lane.session.verdict:  # In a replayed CUDA graph, no collective is there to raise it.
            lane.session.raise_verdict()
        if actual := narrow(segment) if segment.has_slots else segment:
            announce(actual, lane, sizes if actual.entries[0].numel is None else ())


class Route:
    """A spec, bound to this process's groups."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.lane = lane_for(spec.group, spec.device)
        self.group = self.lane.group
        self.lane.ledger.replayed |= bool(spec.recorded)
        if (size := compat.group_named(spec.group).size()) != spec.size:
            raise RuntimeError(
                f"this program was made for a group of {spec.size} ranks, "
                f"but group {spec.group!r} has {size}"
            )
        self.transports: dict[object, Transport] = {}

    def start(self, inputs: list[Tensor], splits: Sequence[int], donated: int = 0) -> Outcome:
        """`inputs` must be contiguous."""
        spec, lane = self.spec, self.lane
        if lane.session.verdict:
            lane.session.raise_verdict()
        if lane.unfinished or lane.orphans:
            lane.catch_up()
        if spec.tag:
            ledger = lane.ledger
            lane.position = position = ledger.cursor
            ledger.cursor = position + 1
            if position < ledger.gate:
                lane.await_vote(position)
        else:
            lane.position = None
        if spec.codec and self._worth_encoding(inputs):
            transport: Transport = Compressed(self._wire(), codec_named(spec.codec), spec.min_bytes)
        else:
            transport = self.transports.get(inputs[0].dtype) or self._choose(inputs[0])
        kind = spec.kind
        if kind == "all_reduce":
            return transport.all_reduce(inputs, spec.op, spec.tag, donated or spec.donated)
        if kind == "all_gather":
            return transport.all_gather(inputs, spec.tag)
        if kind == "reduce_scatter":
            if any(not value.dim() or len(value) % spec.size for value in inputs):
                raise ValueError(f"reduce_scatter needs a length that {spec.size} ranks divide")
            return transport.reduce_scatter(inputs, spec.op, spec.tag)
        received, sent = splits[: spec.size], splits[spec.size :]
        if len(sent) != spec.size or sum(sent) != len(inputs[0]) or min(splits) < 0:
            raise ValueError(
                f"all_to_all cannot cut {len(inputs[0])} rows into {list(sent)} "
                f"and receive {list(received)}"
            )
        return transport.all_to_all(inputs[0], received, sent, spec.tag, spec.donated)

    def _worth_encoding(self, inputs: list[Tensor]) -> bool:
        if self.lane.fake:
            return False
        if self.spec.kind == "all_to_all":  # Lengths differ by rank; each message decides.
            return True
        return self.spec.size > 1 and sum(value.nbytes for value in inputs) >= self.spec.min_bytes

    def _wire(self) -> Wire:
        return (self.spec.route == "same_host" and self.lane.shared) or self.lane.backend

    def _choose(self, example: Tensor) -> Transport:
        spec = self.spec
        transport: Transport
        if spec.device != "cpu" and spec.route == "same_host" and self.lane.nccl:
            transport = custom_all_reduce.wrap(self.lane.backend, spec)
        elif spec.op and (example.dtype, spec.op) not in REDUCERS:
            transport = self.lane.backend
        else:
            transport = self._wire()
        self.transports[example.dtype] = transport
        return transport


def route_for(spec: str) -> Route:
    route = _routes.get(spec)
    if route is None or route.group() not in _groups():
        route = _routes[spec] = Route(parse_spec(spec))
    return route


def run(inputs: list[Tensor], spec: str, splits: Sequence[int]) -> list[Tensor]:
    route = route_for(spec)
    outcome = route.start(inputs, splits)
    return outcome if isinstance(outcome, list) else route.lane.track(outcome).result()
