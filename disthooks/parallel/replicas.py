"""Has the replicas of attached DDP and FSDP2 models watched for drift."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from comms.compat import autograd
from comms.dispatch.named import Piece
from comms.job import state
from comms.watch.drift import WeightWatch
from comms.watch.unhooked import UnhookedModel, UnhookedModels
from disthooks.compat import wrappers
from disthooks.compat.wrappers import ShardSet
from disthooks.parallel import model_numbers

# DDP's hooks that give all ranks the same gradients. Any other may mean the replicas to differ.
_AVERAGING_HOOKS = {"allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"}
_unhooked: weakref.WeakKeyDictionary[Any, UnhookedModel] = weakref.WeakKeyDictionary()  # by reducer


def watch_of_ddp(ddp: Any, module: nn.Module) -> WeightWatch:
    """It keeps neither alive."""
    weak_ddp, weak_module = weakref.ref(ddp), weakref.ref(module)

    def replicated() -> dict[str, Tensor]:
        if (ddp := weak_ddp()) is None:
            return {}
        named = (weak_module() or ddp.module).named_parameters()
        ignored = ddp.parameters_to_ignore
        return {wrappers.PREFIXES.sub("", name): p for name, p in named if name not in ignored}

    group_name = ddp.process_group.group_name
    return WeightWatch(group_name, replicated, lambda: model_numbers.label_of_ddp(weak_ddp()))


def follow_unhooked(ddp: Any, module: nn.Module, is_checked: bool, is_wanted: bool) -> None:
    """For a model whose buckets go straight to PyTorch, or to a hook of the script's."""
    if not is_wanted or wrappers.steps_in_backward(ddp):
        _unhooked.pop(ddp.reducer, None)
    elif ddp.reducer not in _unhooked:
        weak_ddp = weakref.ref(ddp)

        def compares() -> bool:
            ddp = weak_ddp()
            return bool(
                is_checked
                and ddp is not None
                and {*wrappers.python_hooks_of(ddp)} <= _AVERAGING_HOOKS
            )

        model = _unhooked[ddp.reducer] = UnhookedModel(watch_of_ddp(ddp, module), compares)
        state.current().attachment(UnhookedModels).add(ddp.process_group.group_name, model)


class ShardWatch:
    """Compares each shard of an FSDP2 model with the same shard of the other replicas."""

    def __init__(
        self, group_name: str, pieces: Mapping[ShardSet, Sequence[Piece]], label: str
    ) -> None:
        self._pieces, self._backward = pieces, -1
        self._watch = WeightWatch(group_name, self._shards, lambda: label)

    def _shards(self) -> dict[str, Tensor]:
        return {
            piece.names[0]: shard
            for shards, pieces in self._pieces.items()
            for piece, shard in zip(pieces, shards.shards(), strict=True)
        }

    def reducing(self, shards: ShardSet) -> None:
        """Each of the model's sets calls this, once in a backward pass."""
        if shards.averages_replicas() and (backward := autograd.backward_id()) > self._backward:
            self._backward = backward
            self._watch.backward_passed(lambda: True)
