"""Saves and loads the state that passes keep for a model's parameters."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from comms import compat
from comms.shapes import memory_order
from comms.training.replicas.carried import Value
from comms.training.replicas.gradient import GradientState, by_parameter
from disthooks.compat.wrappers import PREFIXES

FORMAT = 1
_FIELDS = {"parameter": str, "layout": str, "name": str, "value": Tensor, "scale": Tensor | None}


class PassState:
    """What `ctx.state` holds for a data_parallel model on this rank, for a checkpoint.

    It is a `Stateful` for `torch.distributed.checkpoint`. No method communicates.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"PassState takes an nn.Module, not {type(model).__name__}")
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, on the CPU."""
        # `torch.distributed.checkpoint` keeps one rank's value for each key, so the key names the
        # rank. It stores a tuple whole, and so can load it before we know which states there are.
        records = tuple(
            {
                "parameter": parameter,
                "layout": _layout(gradient),
                "name": name,
                "value": _copy(value.tensor),
                "scale": None if value.scale is None else _copy(value.scale),
            }
            for parameter, gradient in self._gradients().items()
            for name, value in sorted(gradient.carried.values.items())
        )
        return {"format": FORMAT, "ranks": dist.get_world_size(), f"rank{dist.get_rank()}": records}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replaces this rank's state. If it raises `ValueError`, nothing has changed."""
        gradients = self._gradients()
        loaded: dict[str, dict[str, Value]] = defaultdict(dict)
        for record in _own_records(state_dict):
            parameter, scale = record["parameter"], record["scale"]
            if parameter not in gradients:
                raise ValueError(
                    f"the checkpoint has state for {parameter}, but the model has no such "
                    "parameter under data_parallel"
                )
            if record["layout"] != (layout := _layout(gradients[parameter])):
                raise ValueError(
                    f"{parameter} has {layout}, but its state was saved for {record['layout']}"
                )
            value = Value(_copy(record["value"]), None if scale is None else _copy(scale))
            loaded[parameter][record["name"]] = value
        for parameter, gradient in gradients.items():
            gradient.carried.load(loaded[parameter])

    def clear(self) -> None:
        """Has all states and warm-ups start anew. Call it on all ranks."""
        for gradient in self._gradients().values():
            gradient.carried.load({})

    def _gradients(self) -> dict[str, GradientState]:
        found = {
            PREFIXES.sub("", name): gradient
            for name, parameter in self._model.named_parameters()
            if (gradient := by_parameter.get(id(parameter)))
        }
        if not found:
            raise ValueError(
                "passes keep state only for a model that data_parallel has replicated. This one is "
                "plain, a copy, or has shard=True"
            )
        return found


def _own_records(saved: object) -> tuple[dict[str, Any], ...]:
    if not isinstance(saved, Mapping) or not {"format", "ranks"} <= saved.keys():
        raise ValueError("this is not what PassState.state_dict gives: it has no format and ranks")
    if saved["format"] != FORMAT:
        raise ValueError(
            f"the state has format {saved['format']!r}, and this disthooks reads format {FORMAT}"
        )
    if saved["ranks"] != dist.get_world_size():
        raise ValueError(
            f"the state was saved by {saved['ranks']} ranks, but this job has "
            f"{dist.get_world_size()}. Each rank has its own, so leave it out and start anew"
        )
    if (key := f"rank{dist.get_rank()}") not in saved:
        others = ", ".join(str(each) for each in saved if each not in ("format", "ranks"))
        raise ValueError(
            f"this is the state of {others or 'no rank'}, not of {key}. It differs between ranks, "
            "so each must save and load its own"
        )
    if not (isinstance(records := saved[key], tuple | list) and all(map(_is_record, records))):
        raise ValueError(f"the state of {key} is damaged")
    return tuple(records)


def _is_record(item: object) -> bool:
    return isinstance(item, dict) and all(
        isinstance(item.get(field, ...), kind) for field, kind in _FIELDS.items()
    )


def _layout(gradient: GradientState) -> str:
    """Passes see a gradient in the order of its parameter's memory, so that must stay too."""
    weight = compat.local_part(gradient.parameter)
    order = memory_order(weight)
    return f"shape {list(weight.shape)}" + f" in the order {order}" * (order != sorted(order))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).contiguous()
