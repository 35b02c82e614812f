"""One parameter of a data_parallel model: where its gradient has been, and what it still needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comms import compat
from comms.compat import autograd
from comms.shapes import memory_order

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
REFUSED = (
    "the ranks' backward graphs differ, as when one rank alone has a graph break or runs uncompiled"
)


def inverse(order: list[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


@dataclass(slots=True)
class Piece:
    """What a backward graph has handed to autograd for one parameter."""

    backward: int
    averaged: bool
    cause: str
    tensor: Tensor | None = None  # Holding it stops autograd from adding into it in place.
    took_grad: bool = False  # The average includes what `.grad` held.
    hooked: bool = False  # The tensor hooks have run, ahead of the average.
    withheld: Tensor | None = None  # the local gradient, if zeros were sent in its place


class _Skippable:
    """Stands in for a tensor hook that has already seen the gradient."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, gradient: Tensor) -> None:
        return None


class Tracked:
    """Our hook on the parameter comes ahead of the user's, and reports to `arrive`."""

    def __init__(self, name: str, parameter: Tensor, replica: Any) -> None:
        self.name, self.parameter, self.replica = name, parameter, replica
        self.title = name + replica.suffix  # which no other model of the group has
        self.local = False  # `.grad` holds something that is not averaged yet
        self.cause = UNHOOKED
        self.piece: Piece | None = None
        # The form in which the ranks last agreed to average it. A rank may reuse that one without
        # asking, and no other: two forms that were each accepted once need not fit each other.
        self.form: int | None = None
        self.wrapper: Callable[[], object] = lambda: None  # the DDP that averages it in our place
        self._several = False  # Its last gradient was a sum, so its next one may be as well.
        self._correction: Tensor | None = None
        self._remembered: object = None

    @property
    def label(self) -> str:
        """The title, with what else the ranks must not differ in."""
        order = memory_order(compat.local_part(self.parameter))
        return self.title if order == sorted(order) else f"{self.title} (dims {order})"

    def why_not_in_graph(self, backward: int, node: object) -> str:
        """`node` is the parameter's `AccumulateGrad`."""
        if self._several or (self.piece and self.piece.backward == backward):
            return SEVERAL
        if compat.local_part(self.parameter) is not self.parameter and self._has_user_hooks():
            return SUBCLASS
        return PREHOOK if autograd.has_prehooks(node) else ""

    def needs_preparing(self) -> bool:
        return self.parameter.grad is not None or self._has_user_hooks()

    def prepare(self, gradient: Tensor, piece: Piece) -> Tensor:
        """What DDP would send: the gradient after the tensor hooks, plus what `.grad` holds.

        Both are in memory order, and `gradient` is left as it is. Tensor hooks must see only the
        whole gradient. If this is a part of it, it stays here, and zeros keep the ranks in step.
        """
        order = memory_order(compat.local_part(self.parameter))
        total = gradient.permute(inverse(order))
        if self._has_user_hooks():
            self._restore_hooks()
            total = total.clone()
            if not self.replica.comes_whole(self.parameter):
                piece.withheld = total
                return gradient.new_zeros(gradient.shape)
            for hook in list(autograd.tensor_hooks(self.parameter).values())[1:]:
                total = total if (changed := hook(total)) is None else changed
            piece.hooked = True
        if self.parameter.grad is not None:
            piece.took_grad = True
            return (total + compat.local_part(self.parameter.grad)).permute(order).contiguous()
        return total.permute(order).clone(memory_format=torch.contiguous_format)

    def hand_over(self, piece: Piece) -> None:
        """The graph has run to its end. Until then, an exception leaves `.grad` as it was.

        Afterwards `piece.tensor` is what autograd is to get.
        """
        if self.piece and self.piece.backward == piece.backward:
            return
        self.piece = piece
        if piece.withheld is not None:
            # The peers now hold the average in place of their parts. With this rank's copy of it,
            # the sum over the ranks is right again.
            self._correction, piece.tensor = piece.tensor, piece.withheld
        elif piece.averaged:
            self.local = False
        if piece.took_grad and self.parameter.grad is not None:
            compat.local_part(self.parameter.grad).zero_()
        if piece.hooked:
            hooks = autograd.tensor_hooks(self.parameter)
            for key in list(hooks)[1:]:
                hooks[key] = _Skippable(hooks[key])

    def arrive(self, gradient: Tensor, backward: int) -> None:
        """Autograd has the whole gradient."""
        piece, self.piece = self.piece, None
        if piece is None or piece.tensor is None or piece.backward != backward:
            self.local, self.cause = True, UNHOOKED
            return
        sent, piece.tensor = piece.tensor, None
        added_to = compat.local_part(gradient).data_ptr() != sent.data_ptr()
        self._several = added_to or piece.withheld is not None
        if self._several or not piece.averaged:
            self.local, self.cause = True, SEVERAL if self._several else piece.cause
        if piece.hooked:
            self._restore_hooks()  # Autograd has already read its list of them.

    def take_local(self) -> Tensor | None:
        """`.grad`, if it is still to be averaged. The caller does that in place."""
        gradient, correction = self.parameter.grad, self._correction
        local, self.local, self._correction = self.local, False, None
        if not local or gradient is None:
            return None
        return compat.local_part(gradient) if correction is None else gradient.add_(correction)

    def remember_grad(self) -> None:
        self._remembered = compat.edition(self.parameter.grad)

    def note_changes(self) -> None:
        """A hook that has written into `.grad` may have written something else on each rank."""
        gradient = self.parameter.grad
        if gradient is not None and compat.edition(gradient) != self._remembered:
            self.local, self.cause = True, CHANGED

    def forget_pass(self) -> None:
        self.piece = self._correction = None
        self._restore_hooks()

    def _has_user_hooks(self) -> bool:
        return len(autograd.tensor_hooks(self.parameter)) > 1

    def _restore_hooks(self) -> None:
        hooks = autograd.tensor_hooks(self.parameter)
        hooks.update({key: h.hook for key, h in hooks.items() if isinstance(h, _Skippable)})
