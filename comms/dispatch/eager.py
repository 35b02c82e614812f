"""Collectives that are in no graph. Each is announced to the ledger as it starts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from comms import compat
from comms.agreement.plan import Entry, Plan
from comms.codecs import codec_named, widths_to_agree_on
from comms.dispatch.bound import BoundSpec
from comms.dispatch.check import announce
from comms.dispatch.communicator import Pending
from comms.job import state
from comms.job.job import GroupTable
from comms.source import Source
from comms.spec import spec_of
from comms.transport.backend import REDUCE_OPS
from comms.transport.base import Step, then

_groups = compat.groups


class CallOptions(NamedTuple):
    """The kind, route and label of an eager collective."""

    kind: str = "all_reduce"
    route: str = "same_host"
    checked: bool = True
    source: Source = Source()
    notes: tuple[str, ...] = ()  # Ranks compare these. They say which model it belongs to.
    plain: bool = False  # It keeps its order with the plain collectives, and not with the graphs'.
    root: int | None = None  # of a broadcast, say, as a rank of the group
    compares_bytes: bool = False  # The ranks may give it tensors of different types.
    parts: tuple[int, ...] = ()  # the size of each tensor, where a plain call has several
    of_differences: bool = False  # as in `Spec`


class EagerCall:
    """One kind of eager collective. It goes through the same check as a compiled one."""

    def __init__(
        self,
        example: Tensor,
        op: str,
        group: dist.ProcessGroup | None,
        codec: str | None,
        names: tuple[str, ...],
        options: CallOptions,
    ) -> None:
        if options.kind in ("all_reduce", "reduce_scatter") and (codec or not options.plain):
            _require_reduction(example, op, codec)
        codec = codec if codec and codec_named(codec).shrinks(example.dtype) else ""
        group = member_group(group)
        entry = Entry(
            options.kind,
            group.group_name,
            op if options.root is None else f"{op} with root {options.root}".lstrip(),
            "bytes" if options.compares_bytes else str(example.dtype).removeprefix("torch."),
            numel=None,
            parts=options.parts,
            codec=codec,
            route=options.route,
            names=names,
            notes=options.notes,
            source=str(options.source),
        )
        self.plan = Plan([entry], entry.group)
        self._alone = group.size() == 1 and compat.has_fixed_members(group)
        tag = entry.tag if options.checked and not self._alone else 0
        spec = replace(spec_of(entry, group.size(), example), op=op, tag=tag)
        spec = replace(spec, of_differences=int(options.of_differences))
        self.bound = BoundSpec(spec, options.plain)
        self.communicator, self.group = self.bound.communicator, self.bound.group
        self.bound.site = self.communicator.recorder.site(
            kind=entry.kind,
            op=op,
            dtype=example.dtype,
            source=entry.source,
            library=options.source.library,
            names=names,
            route=entry.route,
            pipeline=None,
        )

    def start(
        self,
        inputs: list[Tensor],
        overwrite: bool = False,
        asynchronous: bool = False,
        into: Sequence[Tensor] = (),
        splits: Sequence[int] = (),
        sizes: Sequence[int] = (),
        in_background: Step | None = None,
    ) -> Pending:
        """With `overwrite`, the inputs belong to the collective until it is done.

        Ranks compare `sizes`, by default those of the inputs. With a last step to take
        `in_background`, the collective finishes even if nothing waits for it.
        """
        if self._alone:
            return self.communicator.track([value.clone() for value in inputs])
        spec, donated = self.bound.spec, (1 << len(inputs)) - 1 if overwrite else 0
        if not sizes:
            shapes = (value.shape for value in inputs)
            widths = widths_to_agree_on(spec.kind, spec.codec, spec.size, shapes)
            sizes = (sum(value.numel() for value in inputs), *widths)
        with self.communicator.starting:
            self._announce(sizes)
            outcome = self.bound.start(inputs, splits, donated, asynchronous, into)
            if in_background:
                outcome = then(outcome, in_background, inputs[0].device)
            return self.communicator.track(outcome)

    def check(self, sizes: Sequence[int]) -> int | None:
        """For a collective that PyTorch is about to carry. Gives its position in the ledger."""
        with self.communicator.starting:
            self._announce(sizes)
            self.bound.admit(asynchronous=True)
            return self.communicator.position

    def _announce(self, sizes: Sequence[int]) -> None:
        if self.bound.spec.tag:
            if (steps := self.communicator.recorder.steps).runs_on_this_thread():
                steps.communicates(self.plan)
            announce(self.plan, self.communicator, sizes)


def _require_reduction(example: Tensor, op: str, codec: str | None) -> None:
    if op not in REDUCE_OPS:
        raise ValueError(f"there is no reduce op {op!r}; choose from {', '.join(REDUCE_OPS)}")
    if op == "avg" and not (example.is_floating_point() or example.is_complex()):
        raise ValueError(f"'avg' needs floats, not {example.dtype}")
    if codec is not None:
        codec_named(codec).require()
        if op not in ("sum", "avg"):
            raise ValueError(f"a codec applies to 'sum' and 'avg', not to {op!r}")


def member_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    state.current()
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup) or chosen not in _groups():
        raise ValueError(
            f"group must be a live process group of this rank, like world.group('dp'): {group!r}"
        )
    return chosen


class _EagerCalls(GroupTable[object, EagerCall]):
    """By the arguments of `call_for`."""


def call_for(
    example: Tensor,
    op: str,
    group: dist.ProcessGroup | None,
    codec: str | None = None,
    names: tuple[str, ...] = (),
    options: CallOptions | None = None,
) -> EagerCall:
    key = (example.dtype, example.is_cpu, op, id(group), codec, names, options)
    job = state.latest
    call = job and job.attachment(_EagerCalls).items.get(key)
    if not call or call.group() not in _groups():
        call = EagerCall(example, op, group, codec, names, options or CallOptions())
        call.communicator.job.attachment(_EagerCalls).items[key] = call
    return call
