"""Keeps a hook on every parameter of a model, however the model changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from comms import compat


class Roster:
    """`hook` gets a parameter's name and gradient. The name is None for one that came later."""

    def __init__(self, model: nn.Module, hook: Callable[[str | None, Tensor], Any]) -> None:
        self._model = model
        self.parameters = self._floats()
        self._hooks = {id(p): functools.partial(hook, name) for name, p in self.parameters.items()}
        self._late_hook = functools.partial(hook, None)
        self._survey()

    def refresh(self) -> None:
        """Cheap while the model stays as it is."""
        if list(map(id, self._members())) != self._ids:
            self._survey()

    def notice(self, parameter: Tensor) -> None:
        """Cheaper still, for code that has just read one parameter."""
        if id(vars(parameter)) not in self._known:
            self._survey()

    def check(self) -> None:
        self.refresh()
        if late := [name for name, parameter in self._late.items() if parameter.requires_grad]:
            raise RuntimeError(
                f"{', '.join(late)} joined the model after data_parallel, and would not be "
                "averaged; finish building the model first"
            )

    def _floats(self) -> dict[str, Tensor]:
        # `functional_call` puts plain tensors in the parameters' places for a while.
        named = ((n, p) for n, p in self._model.named_parameters() if isinstance(p, nn.Parameter))
        return {name: p for name, p in named if p.is_floating_point() or p.is_complex()}

    def _members(self) -> list[object]:
        """Their `__dict__`s stand for them, because `swap_tensors` changes those too."""
        return [vars(item) for table in self._tables for item in table.values() if item is not None]

    def _survey(self) -> None:
        if compat.inside_torch_func() or torch.compiler.is_exporting():
            return  # The parameters are stand-ins.
        present = self._floats()
        self._late = {name: p for name, p in present.items() if id(p) not in self._hooks}
        for parameter in present.values():
            if not parameter.is_inference():
                compat.keep_hook(parameter, self._hooks.get(id(parameter), self._late_hook))
        self._tables: list[dict[str, Any]] = [
            table for module in self._model.modules() for table in compat.tables_of(module)
        ]
        self._held = self._members()  # so that no id is used again
        self._ids = list(map(id, self._held))
        self._known = set(self._ids)
