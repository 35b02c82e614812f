"""One rank's copy of a data_parallel model, and what it does in forward and backward passes.

A hooked backward graph averages the gradients that it computes; see `in_graph`. The others are
averaged when the backward pass ends, or on arrival if a hook reads them sooner; see
`outside_graph`. Other writes to `.grad` are found when the optimizer steps; see `comparing`.
"""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from torch import Tensor, nn

from comms import compat
from comms.compat import autograd
from comms.dispatch.communicator import communicator_for
from comms.training.buffers import Buffers, copy_all
from comms.training.replicas.carried import Carried, Next
from comms.training.replicas.comparing import make_equal
from comms.training.replicas.gradient import CHANGED, TRACED, GradientState, by_parameter
from comms.training.replicas.outside_graph import Reducer
from comms.watch.drift import WeightWatch


class Replica:
    """The replicated parameters and buffers of one model on this rank."""

    def __init__(
        self,
        model: nn.Module,
        group_name: str,
        ignored: Collection[str],
        suffix: str,
        buffers: Buffers | None,
    ) -> None:
        """`suffix` follows the parameters' names wherever the ranks compare them."""
        self.model, self.group_name, self.ignored = model, group_name, ignored
        self.suffix, self.buffers = suffix, buffers
        self.gradients: dict[int, GradientState] = {}  # by the parameter's id
        self.reducer = Reducer(group_name)
        self.ddp: Callable[[], object] = lambda: None  # a weak reference to a DDP that wraps it
        self.checked = True  # False once a graph with `check_ranks=False` has run
        self.has_run_backward = self.has_optimizer = self.had_unequal_gradients = False
        self._forward_syncs: bool | None = None  # what the latest forward passes asked for
        self._forward_is_used = False  # A backward pass, perhaps a nested one, has followed them.
        self._buffers_missed = False  # A backward pass had no call of the model itself before it.
        self._kept_local = False  # The latest backward pass ran to its end under `no_sync`.
        self._watch = WeightWatch(group_name, self._parameters, lambda: suffix)
        # By id. Reentrant checkpointing nests them, and autograd drops one that fails.
        self._running = weakref.WeakValueDictionary[int, BackwardPass]()

    @property
    def syncing(self) -> bool:
        """Whether the backward pass averages. As under DDP, its forward pass has decided that.

        If only submodules were called, the present value of the model's flag decides.
        """
        return self._wants_sync() if self._forward_syncs is None else self._forward_syncs

    def steps_alone(self) -> bool:
        """Whether `no_sync` has asked for this rank's own gradients, as local SGD does."""
        return not self.syncing if autograd.is_in_backward() else self._kept_local

    def late_parameters(self) -> dict[str, Tensor]:
        """The trainable parameters that have joined the model since `data_parallel`."""
        named = self.model.named_parameters(remove_duplicate=False)
        new = ((n, p) for n, p in named if id(p) not in by_parameter and n not in self.ignored)
        # `functional_call` puts plain tensors in the parameters' places for a while.
        return {n: p for n, p in new if isinstance(p, nn.Parameter) and p.requires_grad}

    def before_forward(self, has_gradients: bool, syncs: bool) -> None:
        """Reads `no_sync` and broadcasts the buffers, when the model itself is called."""
        if has_gradients and (syncs or self._forward_is_used or self._forward_syncs is None):
            self._forward_syncs, self._forward_is_used = syncs, False
        if self.buffers and not self.ddp():
            if has_gradients:
                self.buffers.before_training(syncs)
                self.buffers.expect_backward()
            else:
                self.buffers.before_evaluating()

    def backward_pass(self) -> "BackwardPass":
        """The running backward pass. The first call schedules `after_backward` for its end."""
        if (number := autograd.backward_id()) < 0:
            raise RuntimeError(TRACED)
        self.has_run_backward, self._kept_local = True, False
        if (backward := self._running.get(number)) is None:
            backward = self._running[number] = BackwardPass(self, number)
            autograd.after_backward(backward)
        return backward

    def average_now(self, state: GradientState) -> None:
        """Averages one gradient for a hook that reads `.grad` before the backward pass ends."""
        if self.syncing:
            self.reducer.average([state])
            self.backward_pass().averaged_early[state] = compat.version_of(state.parameter.grad)

    def after_backward(self, backward: "BackwardPass") -> None:
        """Averages the gradients that are still local, and shares the buffers."""
        syncing, states = self.syncing, list(self.gradients.values())
        for state, version in backward.averaged_early.items():
            if (grad := state.parameter.grad) is not None and compat.version_of(grad) != version:
                state.local, state.cause = True, CHANGED
        if syncing:
            self.reducer.average(states)
            make_equal(list(backward.averaged_early))  # A write through `.data` leaves no trace.
            self._buffers_missed |= self._forward_syncs is None
            copy_all(self.group_name)
        while backward.next_states:
            carried, following = backward.next_states.popitem()
            carried.advance(following)
        del self._running[backward.number]
        self._forward_is_used, self._kept_local = True, not syncing
        if autograd.running_node() is None:  # Otherwise reentrant checkpointing nested this pass.
            self._catch_up_on_buffers()
            # Under `no_sync`, the backward passes of other forward passes may still follow.
            if syncing or not self._wants_sync():
                self._forward_syncs = None
        if not self._running:
            if syncing:
                self._watch.backward_passed(lambda: self.checked)
            self.reducer.warn_of_missed_passes(states)

    def before_step(self) -> None:
        """Ends the training step, when an optimizer steps outside a backward pass."""
        self.has_optimizer = True
        if self._forward_is_used:
            self._forward_syncs = None
        self._catch_up_on_buffers()

    def _wants_sync(self) -> bool:
        return bool(vars(self.model).get("require_backward_grad_sync", True))

    def _parameters(self) -> dict[str, Tensor]:
        return {state.names[0]: state.parameter for state in self.gradients.values()}

    def _catch_up_on_buffers(self) -> None:
        missed, self._buffers_missed = self._buffers_missed, False
        if missed and self.buffers and not self.ddp():
            self.buffers.broadcast()


class BackwardPass:
    """One backward pass of a replica. Autograd calls it at the end, or drops it on a failure."""

    _has_ended = True  # until `__init__` has succeeded

    def __init__(self, replica: Replica, number: int) -> None:
        self._replica, self.number = replica, number
        self.averaged_early: dict[GradientState, object] = {}  # with the version of `.grad` then
        self.next_states: dict[Carried, dict[str, Next]] = defaultdict(dict)
        self._ledger = communicator_for(replica.group_name).ledger
        self._position, self._has_ended = self._ledger.next_position(), False

    @functools.cached_property
    def parts(self) -> Counter[int]:
        return autograd.gradient_parts()

    @compat.without_dynamo
    def __call__(self) -> None:
        self._replica.after_backward(self)
        self._has_ended = True

    def __del__(self) -> None:
        if not self._has_ended:
            for state in self._replica.gradients.values():
                state.after_failure()
            self._ledger.interrupted |= self._ledger.cursor > self._position
