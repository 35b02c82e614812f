"""Hooks that leave no trace in a model's copies, nor in compiled graphs."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from disthooks.compat.private import InstructionTranslator, dynamo

_KEY = -1  # of our hook. It is the same in all models, so that they can share compiled code.
_calls: weakref.WeakKeyDictionary[Any, dict[int, list[tuple[Any, ...]]]] = (
    weakref.WeakKeyDictionary()  # by graph, and by the object's id
)


def add_hidden_pre_hook(module: Any, hook: Callable[..., None]) -> None:
    """It runs ahead of the module's other hooks. Copies, pickles and TorchScript leave it out."""
    hooks = module._forward_pre_hooks
    hooks[_KEY] = hook
    hooks.move_to_end(_KEY, last=False)

    def others() -> OrderedDict[int, Any]:
        return OrderedDict((key, each) for key, each in hooks.items() if key != _KEY)

    # The table itself must stay, since the handles of earlier hooks refer to it.
    hooks.__reduce_ex__ = lambda protocol: others().__reduce_ex__(protocol)
    hooks.values = lambda: others().values()  # TorchScript reads these, and a call reads `items`.
    # Dynamo would reuse code that it compiled for a plain copy, since it has no guard on an empty
    # table of hooks. It does have one on the type of these two tables.
    for name in ("_parameters", "_modules"):
        if type(table := vars(module).get(name)) is dict:
            vars(module)[name] = _ordered_until_copied(table)


def _ordered_until_copied(table: dict[str, Any]) -> Any:
    ordered: Any = OrderedDict(table)
    ordered.__reduce_ex__ = lambda protocol: (dict, (), None, None, iter(ordered.items()))
    return ordered


class Traced:
    """The object in a local variable of the function that Dynamo is tracing now.

    With it, a hook can have Python code run ahead of the graph. A graph break would cost the
    overlap, and an op in the graph would keep identical models from sharing that graph.
    """

    def __init__(self, name: str) -> None:
        self._graph: Any = InstructionTranslator.current_tx().output
        self._variable: Any = self._graph.current_tx.symbolic_locals[name].realize()
        self.value = self._variable.value

    def can_call_ahead(self) -> bool:
        """False in an export, and for an object that the traced code itself has made."""
        return not self._graph.export and self._variable.source is not None

    def may_break_graph(self) -> bool:
        return not self._graph.root_tx.one_graph

    def is_in_subgraph(self) -> bool:
        """As in the body of a checkpoint or of `torch.cond`."""
        return self._graph.current_tracer is not self._graph.root_tracer

    def assigned(self, attribute: str) -> Any:
        """The constant that the traced code has assigned to the attribute so far, or None."""
        effects = self._graph.side_effects
        if not effects.has_pending_mutation_of_attr(self._variable, attribute):
            return None
        return effects.load_attr(self._variable, attribute).as_python_constant()

    def calls_ahead(self) -> list[tuple[Any, ...]]:
        """The constants of each `call_ahead` for this object in this graph."""
        by_object = _calls.setdefault(self._graph.tracing_context, {})
        return by_object.setdefault(id(self.value), [])

    def call_ahead(self, function: Callable[..., None], *constants: Any) -> None:
        """Each run of the compiled code begins with `function(value, *constants)`."""
        self.calls_ahead().append(constants)
        code = dynamo.codegen.PyCodegen(self._graph.root_tx)
        code.add_push_null(lambda: code.load_import_from(function.__module__, function.__name__))
        code(self._variable.source)
        code.extend_output([code.create_load_const(each) for each in constants])
        code.call_function(1 + len(constants), False)
        code.pop_top()
        self._graph.pregraph_bytecode.extend(code.get_instructions())
