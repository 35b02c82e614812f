"""The private interfaces behind torch.distributed's functions: c10d's ops, and their `Work`."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from comms import compat, frames

_native: Any = torch._C._distributed_c10d
_KEY = torch._C.DispatchKey.BackendSelect  # The last key above the backends' own kernels.
# An op takes and gives these in boxes. NCCL gives a box that holds None for a blocking call.
unbox_group: Callable[[Any], dist.ProcessGroup] = dist.ProcessGroup.unbox
unbox_work: Callable[[Any], dist.Work | None] = _native.Work.unbox
without_autocast: Any = torch._C._DisableAutocast
FINISHED = _native.FakeWork().boxed()
work_from_future: Callable[[Any], Any] = _native._create_work_from_future
_REDUCE_OPS = {int(op): n.lower() for n, op in _native.ReduceOp.RedOpType.__members__.items()}
_MAKES_A_GROUP = inspect.unwrap(dist.distributed_c10d._new_process_group_helper).__code__
_mesh_names: dict[str, str] = {}

Stock = Callable[[], Any]  # Runs a call as PyTorch would, and gives its boxed work.


class _OnThisThread(threading.local):
    is_ours = False  # The call is a step of one of our own collectives.
    holder: dist.Work | None = None  # see `box_work`


_this_thread = _OnThisThread()


@contextlib.contextmanager
def _replaced(owner: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    stock = inspect.getattr_static(owner, name)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, stock)


def intercept(
    ops: Iterable[str], reader: Callable[..., Any], handle: Callable[[Any, Stock], Any]
) -> contextlib.ExitStack:
    """Puts a kernel on each of the ops that this torch has, until the result is closed.

    `reader` gets an op's name and its parameters' defaults, and gives a function that reads a
    call's arguments. `handle` gets what that function gives, and returns the call's boxed work.
    """
    library = torch.library.Library("c10d", "IMPL")
    with contextlib.ExitStack() as undo:
        undo.callback(library._destroy)
        for name in (name for name in ops if hasattr(torch.ops.c10d, name)):
            op = getattr(torch.ops.c10d, name).default
            read = reader(name, {each.name: each.default_value for each in op._schema.arguments})
            library.impl(name, _kernel(op, read, handle), _KEY.name, with_keyset=True)
        for name in filter(vars(dist.Work).__contains__, _PYTHON_METHODS):
            undo.enter_context(_replaced(dist.Work, name, functools.partial(_forwarding, name)))
        undo.enter_context(_replaced(DeviceMesh, "_init_one_process_group", _noting_its_name))
        undo.callback(_mesh_names.clear)
        return undo.pop_all()


def _kernel(op: Any, read: Callable[..., Any], handle: Callable[[Any, Stock], Any]) -> Any:
    redispatch, results = op._handle.redispatch_boxed, len(op._schema.returns)

    def kernel(keys: Any, *args: Any) -> Any:
        def stock() -> Any:
            result = redispatch(keys.remove(_KEY), *args)
            return result[1] if results == 2 else result

        work = stock() if _this_thread.is_ours else handle(read(args), stock)
        return (args[0], work) if results == 2 else work

    compat.never_compile_alone(kernel, nor_callees=True)
    return kernel


class Unintercepted:
    """A process group whose calls pass our kernels by. It does not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.proxy(group)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._group.__class__

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def method(*args: Any) -> Any:
            _this_thread.is_ours = True
            try:
                return getattr(self._group, name)(*args)
            finally:
                _this_thread.is_ours = False

        return method


def reduce_op_name(boxed: Any) -> str:
    return _REDUCE_OPS[boxed._get_method("op")()]


def sender_of(work: dist.Work) -> int | None:
    """Of a finished receive from any rank, as a rank of the group. None if the work has failed."""
    with contextlib.suppress(RuntimeError):
        return sender if (sender := work._source_rank()) >= 0 else None
    return None


# C++ passes only `wait` and `get_future` on to a `Work` that is written in Python.
_PYTHON_METHODS = (
    *("is_completed", "is_success", "exception", "result", "get_future_result", "synchronize"),
    *("source_rank", "_source_rank", "block_current_stream", "_get_duration", "_get_op_type"),
)
_held: weakref.WeakKeyDictionary[dist.Work, Any] = weakref.WeakKeyDictionary()


def _forwarding(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def method(work: dist.Work) -> Any:
        return ours.forwarded(name) if (ours := _held.get(work)) is not None else stock(work)

    return method


class _Holding(dist.ProcessGroup):
    def barrier(self, options: Any) -> Any:  # type: ignore[override]
        return _this_thread.holder


_holding, _NO_OPTIONS = _Holding(0, 1), dist.BarrierOptions()  # type: ignore[call-arg]


def box_work(work: dist.Work) -> Any:
    """Boxes a `Work` that is written in Python, so that it lives as long as any caller has it.

    C++ alone does not keep such an object alive. But it wraps whatever a Python process group
    returns in a holder that does, so a dummy group's `barrier` returns `work`. The holder's Python
    object must last until our caller has it. It is kept until this thread's next wait or call.
    """
    _this_thread.holder = work
    _this_thread.holder = holder = dist.ProcessGroup.barrier(_holding, _NO_OPTIONS)
    _held[holder] = work
    return holder.boxed()


def release_latest_work() -> None:
    """The caller of this thread's latest `box_work` has its result by now."""
    _this_thread.holder = None


def _noting_its_name(make: Callable[..., Any]) -> Any:
    def make_and_note(layout: Any, rank_map: Any, dim_name: str, *rest: Any, **named: Any) -> Any:
        group_name = make(layout, rank_map, dim_name, *rest, **named)
        if not dim_name.startswith("dim_"):
            _mesh_names[group_name] = dim_name
        return group_name

    return staticmethod(make_and_note)


class NewGroup(NamedTuple):
    name: str  # By default it is a count of this rank's calls of `new_group`.
    members: list[int]
    awaited: list[int]  # the ranks that must come before the call returns
    timeout: float


def group_in_the_making(stack: list[FrameType]) -> NewGroup | None:
    """The group that the thread with this stack is connecting in `new_group`."""
    making = next((frame for frame in stack if frame.f_code is _MAKES_A_GROUP), None)
    if making is None:
        return None
    known = frames.locals_of(making)
    if not (members := list(known["global_ranks_in_group"])):  # the next default group
        return None
    parent = known.get("split_from")  # NCCL's split needs the ranks outside the group too.
    awaited = list(range(parent.size())) if parent else members
    return NewGroup(known["group_name"], members, awaited, known["timeout"].total_seconds())


def group_titles() -> dict[str, str]:
    """By group name: its dimension of a `DeviceMesh`, or else the description that it was given.

    A mesh describes the groups that it makes. It cannot do so where it takes the default group.
    """
    described = ((name, group.group_desc) for group, name in compat.groups().copy().items())
    vague = ("undefined", "default_pg", "mesh_default", "mesh_dim_")
    titles = {n: text.removeprefix("mesh_") for n, text in described if not text.startswith(vague)}
    return {name: title for name, title in titles.items() if title} | _mesh_names
