"""Keeps a hook on every parameter of a model, and notices those that join it later."""

import collections
import functools
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from comms import compat
from comms.compat import autograd


class _Canary:
    """Lives in a parameter's `__dict__`. `swap_tensors` drops it together with the hooks."""

    def __reduce__(self) -> Any:
        return collections.OrderedDict, ()  # which `torch.load` takes anywhere


@dataclass(unsafe_hash=True)
class _Alarm:
    """The hook of a parameter that may have joined the model."""

    hooks: "weakref.ref[ParameterHooks]"
    parameter: int  # its id

    def __call__(self, gradient: Tensor) -> None:
        if (hooks := self.hooks()) and self.parameter in map(id, hooks.late().values()):
            hooks.check()


class ParameterHooks:
    """Our tensor hook on each parameter of one model. `hook` gets its name and its gradient."""

    def __init__(
        self, model: nn.Module, ignored: Collection[str], hook: Callable[[str, Tensor], Any]
    ) -> None:
        self._model, self._ignored = model, ignored
        self.parameters = self._floats()
        self._hooks = {id(p): functools.partial(hook, name) for name, p in self.parameters.items()}
        self._canaries: dict[str, weakref.ref[_Canary]] = {}
        for name in self.parameters:
            self._attach(name)
        self._survey()

    def notice(self, owner: nn.Module, parameter: Tensor) -> None:
        """`parameter` is about to be registered, on a module of this model or of any other.

        While none of ours trains, no other hook would be there to run `check`.
        """
        if type(parameter) is not nn.Parameter:
            return
        if id(owner) in self._modules or not any(p.requires_grad for p in self.parameters.values()):
            self._set_alarm(parameter)

    def release(self, name: str) -> None:
        parameter = self.parameters.pop(name)
        del self._canaries[name]
        _remove_hooks(parameter, lambda hook: hook is self._hooks[id(parameter)])

    def late(self) -> dict[str, Tensor]:
        """The trainable parameters that have joined. Cheap while the model stays as it is."""
        if list(map(id, self._members())) != self._ids:
            self._survey()
        return {n: p for n, p in self._late.items() if p.requires_grad and not _is_hooked(p)}

    def check(self) -> None:
        if late := self.late():
            raise RuntimeError(
                f"{', '.join(late)} joined the model after data_parallel, and would not be "
                "averaged; finish building the model first"
            )

    def _attach(self, name: str, dead: object = None) -> None:
        parameter = self.parameters[name]
        _remove_hooks(parameter, lambda hook: isinstance(hook, _Alarm))
        _keep_hook(parameter, self._hooks[id(parameter)])
        canary = vars(parameter)["_disthooks"] = _Canary()
        self._canaries[name] = weakref.ref(canary, functools.partial(self._attach, name))

    def _set_alarm(self, parameter: Tensor) -> None:
        if not _is_hooked(parameter):
            _keep_hook(parameter, _Alarm(weakref.ref(self), id(parameter)))

    def _floats(self) -> dict[str, Tensor]:
        # `functional_call` puts plain tensors in the parameters' places for a while.
        named = ((n, p) for n, p in self._model.named_parameters() if isinstance(p, nn.Parameter))
        # As under DDP, a tied parameter is ignored only if all of its names are.
        every = self._model.named_parameters(remove_duplicate=False)
        kept = {id(p) for name, p in every if name not in self._ignored}
        return {
            n: p for n, p in named if id(p) in kept and (p.is_floating_point() or p.is_complex())
        }

    def _members(self) -> list[object]:
        return [item for table in self._tables for item in table.values()]

    def _survey(self) -> None:
        self._late = {name: p for name, p in self._floats().items() if id(p) not in self._hooks}
        for parameter in self._late.values():
            self._set_alarm(parameter)
        modules = list(self._model.modules())
        self._modules = set(map(id, modules))
        self._tables: list[dict[str, Any]] = [t for m in modules for t in compat.tables_of(m)]
        self._held = self._members()  # so that no id is used again
        self._ids = list(map(id, self._held))


def _is_hooked(parameter: Tensor) -> bool:
    canary = vars(parameter).get("_disthooks")
    return isinstance(canary, _Canary) and weakref.getweakrefcount(canary) > 0


def _keep_hook(parameter: Tensor, hook: Callable[..., Any]) -> None:
    can_train = parameter.is_floating_point() or parameter.is_complex()
    if can_train and not parameter.is_inference() and not torch.compiler.is_compiling():
        autograd.keep_hook_first(parameter, hook)


def _remove_hooks(parameter: Tensor, unwanted: Callable[[object], bool]) -> None:
    hooks = autograd.tensor_hooks(parameter)
    for key in [key for key, hook in hooks.items() if unwanted(hook)]:
        del hooks[key]
