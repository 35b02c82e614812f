"""Lists the dotted names, such as `config.scale`, in a function's bytecode."""

import dis
import functools
import itertools
from types import CodeType
from typing import Any, NamedTuple

_PADDING = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_SCOPES = {"GLOBAL": "global", "NAME": "global", "DEREF": "closure", "CLASSDEREF": "closure"}
_SCOPES |= {"GLOBALS": "global", "CONST": "constant", "INT": "constant"}


class Name(NamedTuple):
    scope: str  # global, closure, constant, import, or other for a value that the code computes
    root: Any  # a variable's name, a constant, or an import's (module, fromlist, level)
    attributes: tuple[str, ...] = ()
    arguments: tuple["Name", ...] = ()  # of its call or subscript, if all of them are names


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> tuple[Name, ...]:
    """The names that `code` and the functions nested in it read."""
    steps, names = _steps(code), []
    for place, step in enumerate(steps):
        if isinstance(step, Name):
            given = [*itertools.takewhile(lambda each: isinstance(each, Name), steps[place + 1 :])]
            is_applied = steps[place + 1 + len(given)] == len(given)
            names.append(step._replace(arguments=tuple(given)) if is_applied else step)
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return (*names, *(name for each in nested for name in names_in(each)))


def _steps(code: CodeType) -> list[Any]:
    """A `Name` for each load, the number of arguments for a call or a subscript, or else None."""
    steps: list[Any] = []
    for each in dis.get_instructions(code):
        operation, value = each.opname, each.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            owner = steps.pop() if isinstance(steps[-1], Name) else Name("other", None)
            steps.append(owner._replace(attributes=(*owner.attributes, value)))
        elif operation == "IMPORT_NAME":
            root = (value, steps[-1].root, steps[-2].root)
            paths = [(member,) for member in root[1]] if root[1] else [()]
            steps += [*(Name("import", root, path) for path in paths), None]
        elif operation.startswith("LOAD_"):
            steps.append(Name(_SCOPES.get(operation.split("_")[-1], "other"), value))
        elif operation.endswith("_SUBSCR") or each.argrepr == "[]":
            steps.append(1)
        elif operation not in _PADDING:
            steps.append(value if operation == "CALL" else None)
    return steps
