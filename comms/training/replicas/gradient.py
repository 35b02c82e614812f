"""The state of one parameter's gradient: whether it has been averaged, and if not, why."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.shapes import memory_order
from comms.training.replicas.carried import Carried

TRACED = (
    "data_parallel needs autograd to run the backward pass, but it was traced into a graph: turn "
    "off Dynamo's compiled_autograd and trace_autograd_ops"
)
# Why a gradient was not averaged in a graph.
UNHOOKED = (
    "they come from code that the hooks did not compile. If the model is compiled with hooks, "
    "TORCH_LOGS=graph_breaks shows what Dynamo left to eager, as it does with a checkpointed "
    "block that has a graph break"
)
SEVERAL = (
    "each is a sum of parts from several graphs, as when a model is called twice or a layer is "
    "used on both sides of a graph break. Compile all its uses as one graph"
)
SUBCLASS = "they are DTensors with tensor hooks"
PREHOOK = "their `AccumulateGrad` nodes have prehooks, which must see a rank's own gradient"
CHANGED = "a hook changes their `.grad` after it has been averaged, so it is averaged again"
WARMING_UP = "a pass has asked for that in their first steps"
REFUSED = (
    "the ranks' backward graphs differ, as when one rank alone has a graph break or runs uncompiled"
)
by_parameter: "weakref.WeakValueDictionary[int, GradientState]" = weakref.WeakValueDictionary()


def inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


class _SkippedHook:
    """Takes the place of a tensor hook that `prepare` has already called."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: Tensor) -> None:
        return None


class GradientState:
    """Follows one parameter's gradient through a backward pass. `by_parameter` finds it by `id`.

    A hooked graph calls `before_graph`, `prepare` and `after_graph`. Then our tensor hook calls
    `on_gradient`. Whatever is still `local` when the pass ends goes through `take_local`.
    """

    def __init__(self, names: list[str], parameter: Tensor, replica: Any) -> None:
        """A tied parameter has several `names`."""
        self.names, self.parameter, self.replica = names, parameter, replica
        self.title = names[0] + replica.suffix  # unique among the models of the group
        self.carried = Carried()  # what passes keep for it from step to step
        self.local = False  # `.grad` holds values that have not been averaged.
        self.cause = UNHOOKED  # why no graph averaged the latest gradient; empty if one did
        # A digest of the buckets in which it was last averaged. A rank may reuse only those without
        # asking its group, because two forms that were each accepted once need not fit each other.
        self.form: int | None = None
        self.ddp: Callable[[], object] = lambda: None  # a weak reference to a DDP that averages it
        self._several = False  # The last gradient was a sum of parts, so the next may be one too.
        self._backward = -1  # the backward pass in which a graph returned `_returned`
        self._returned: Tensor | None = None  # Holding it stops autograd from adding in place.
        self._withheld: Tensor | None = None  # a part that `prepare` replaced with zeros
        self._correction: Tensor | None = None  # the average that came back for those zeros

    @property
    def label(self) -> str:
        """What the ranks compare: the title, and the memory layout."""
        order = memory_order(compat.local_part(self.parameter))
        return self.title if order == sorted(order) else f"{self.title} (dims {order})"

    def before_graph(self, backward: int, accumulate_grad: object) -> str:
        """Returns why the graph that is about to run cannot average this gradient, or ""."""
        self._withheld = None
        if self._several or self._has_part(backward):
            return SEVERAL
        if compat.local_part(self.parameter) is not self.parameter and self._has_user_hooks():
            return SUBCLASS
        return PREHOOK if autograd.has_prehooks(accumulate_grad) else ""

    def needs_preparing(self) -> bool:
        return self.parameter.grad is not None or self._has_user_hooks()

    def prepare(self, gradient: Tensor) -> Tensor:
        """Returns what DDP would send: the gradient after the tensor hooks, plus `.grad`.

        The argument and the result are in memory order. Tensor hooks must see the whole gradient,
        so a part of one stays on this rank, which sends zeros in its place.
        """
        order = memory_order(compat.local_part(self.parameter))
        total = gradient.permute(inverse(order))
        if self._has_user_hooks():
            self._restore_hooks()
            total = total.clone()
            if self.replica.backward_pass().parts[id(self.parameter)] != 1:
                self._withheld = total
                return gradient.new_zeros(gradient.shape)
            for hook in list(autograd.tensor_hooks(self.parameter).values())[1:]:
                total = total if (changed := hook(total)) is None else changed
        if self.parameter.grad is not None:
            return (total + compat.local_part(self.parameter.grad)).permute(order).contiguous()
        return total.permute(order).clone(memory_format=torch.contiguous_format)

    def after_graph(self, result: Tensor, backward: int, cause: str) -> Tensor:
        """Returns what autograd gets. `cause` is empty if the graph has averaged `result`.

        `.grad` changes only here, so that an exception in the graph leaves it as it was.
        """
        if self._has_part(backward):
            return result
        self._backward, self._returned, self.cause = backward, result, cause
        if self._withheld is not None:
            # The other ranks now hold the average in place of their parts. Adding this rank's copy
            # of that average later makes the sum over the ranks right again.
            self._returned, self._correction, self._withheld = self._withheld, result, None
        elif not cause:
            self.local = False
            if self.parameter.grad is not None:  # The average includes it.
                compat.local_part(self.parameter.grad).zero_()
            hooks = autograd.tensor_hooks(self.parameter)
            for key in list(hooks)[1:]:
                hooks[key] = _SkippedHook(hooks[key])
        return self._returned

    def on_gradient(self, gradient: Tensor, backward: int) -> None:
        """Notes whether the whole gradient, which autograd now has, is still to be averaged."""
        returned, self._returned = self._returned, None
        if returned is None or self._backward != backward:
            self.cause = UNHOOKED
        else:
            added_to = compat.local_part(gradient).data_ptr() != returned.data_ptr()
            self._several = added_to or self._correction is not None
            self.cause = SEVERAL if self._several else self.cause
            self._restore_hooks()  # Autograd has already read its list of hooks.
        self.local |= bool(self.cause)

    def take_local(self) -> Tensor | None:
        """Returns `.grad` for the caller to average in place."""
        gradient, correction = self.parameter.grad, self._correction
        self.local, self._correction = False, None
        if gradient is None:
            return None
        return compat.local_part(gradient) if correction is None else gradient.add_(correction)

    def after_failure(self) -> None:
        self._returned = self._withheld = self._correction = None
        self._restore_hooks()

    def _has_part(self, backward: int) -> bool:
        """Whether another graph of this backward pass has returned a part of the gradient."""
        return self._returned is not None and self._backward == backward

    def _has_user_hooks(self) -> bool:
        return len(autograd.tensor_hooks(self.parameter)) > 1  # Ours is the first.

    def _restore_hooks(self) -> None:
        if self._has_user_hooks():
            hooks = autograd.tensor_hooks(self.parameter)
            hooks.update({key: h.hook for key, h in hooks.items() if isinstance(h, _SkippedHook)})
