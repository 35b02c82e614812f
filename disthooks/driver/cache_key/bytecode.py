"""What a function's code names and calls, read from its bytecode without running it."""

import dis
import functools
import types
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

_IGNORED = {"PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_CALLS = {"CALL", "CALL_KW", "CALL_FUNCTION_EX"}
_FUNCTIONS = {"MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "LOAD_BUILD_CLASS"}
_FUNCTIONS |= {"LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"}
_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_NO_RESULT = ("STORE_", "POP_", "JUMP_", "DELETE_")


@dataclass(eq=False)
class Use:
    """An expression of the form `root.a.b`, or a call of one.

    The `root` of an import is its (name, fromlist, level). A "function" is one that the code
    defines, and "computed" is any other value, such as an argument or the result of a call.
    """

    kind: Literal["global", "closure", "import", "constant", "function", "computed"]
    root: Any = None
    path: tuple[str, ...] = ()
    called: bool = False
    arguments: tuple["Use | None", ...] = ()  # of the call, or the key of `use[key]`
    aliased: bool = False  # it only gets a local name, and each use of that name is listed


class _Operation(NamedTuple):
    name: str
    argument: Any
    instruction: dis.Instruction


Stack = list[Use | None]


@functools.lru_cache(maxsize=1024)
def uses_in(code: types.CodeType) -> tuple[Use, ...]:
    """Every load in `code` and in the functions nested in it."""
    return tuple(_Reader(code, {name: Use("closure", name) for name in code.co_freevars}).read())


class _Reader:
    """Follows the stack, to tell what each call is given. No load depends on it to be listed."""

    def __init__(self, code: types.CodeType, outer: dict[str, Use]) -> None:
        self._code = code
        self._aliases = {name: outer[name] for name in code.co_freevars if name in outer}
        self._operations = list(_operations(code))
        self._assigned_once = _assigned_once(code, self._operations)
        self._uses: list[Use] = []
        self._stack: Stack = []

    def read(self) -> list[Use]:
        jumps: dict[int, list[Stack]] = {}
        latest, falls_through = None, True
        for name, argument, instruction in self._operations:
            if arriving := jumps.pop(instruction.offset, None):
                self._stack = _merge(arriving + [self._stack] * falls_through)
                latest = None
            if instruction.opcode in dis.hasjrel:
                jumps.setdefault(argument, []).append(self._after_jump(instruction))
            falls_through = not name.startswith(_NO_NEXT)
            if name not in _IGNORED:
                latest = self._step(name, argument, instruction, latest)
        for constant in self._code.co_consts:
            if isinstance(constant, types.CodeType):
                self._uses += _Reader(constant, self._aliases).read()
        return self._uses

    def _step(
        self, name: str, argument: Any, instruction: dis.Instruction, latest: Use | None
    ) -> Use | None:
        """`latest` is what the previous operation loaded. Returns the same for this one."""
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            return self._load(Use("global", argument), effect)
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            return self._load(Use("constant", argument))
        if name == "LOAD_VARIABLE":
            return self._load(replace(self._aliases.get(argument) or Use("computed")))
        if name in ("LOAD_ATTR", "LOAD_METHOD") and latest:
            latest.path += (argument,)
            self._stack += [None] * effect
            return latest
        if name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            self._pop(taken := 3 if name == "LOAD_SUPER_ATTR" else 1)
            return self._load(Use("computed", path=(argument,)), effect + taken)
        if name in _FUNCTIONS:
            self._pop(1 - effect)
            return self._load(Use("function"))
        if name == "IMPORT_NAME":
            level, names = (use and use.root for use in self._pop(2))
            return self._load(Use("import", (argument, names, level)))
        if name == "IMPORT_FROM" and (module := self._stack[-1]):
            module.aliased = True
            return self._load(Use(module.kind, module.root, (*module.path, argument)))
        if name == "STORE_VARIABLE":
            if latest and latest.kind != "computed" and argument in self._assigned_once:
                self._aliases[argument] = replace(latest)
                latest.aliased = True
            self._pop(1)
        elif name == "SWAP":
            values = self._pop(argument)
            self._stack += [values[-1], *values[1:-1], values[0]]
        elif name in _CALLS:
            self._call(name, self._pop(argument + 2 if name == "CALL" else 1 - effect))
        elif name in ("BINARY_SUBSCR", "CONTAINS_OP") or instruction.argrepr == "[]":
            container, key = self._pop(2)[:: -1 if name == "CONTAINS_OP" else 1]
            if container:
                container.arguments = (key,)
            self._stack.append(None)
        else:
            results = max(effect, 0 if name.startswith(_NO_RESULT) else 1)
            self._pop(results - effect)
            self._stack += [None] * results
        return None

    def _load(self, use: Use, slots: int = 1) -> Use:
        self._uses.append(use)
        self._stack += [*[None] * (slots - 1), use]
        return use

    def _call(self, name: str, values: Stack) -> None:
        # The callee shares two slots with a placeholder. Python versions differ on the order.
        callee = values[0] or values[1]
        if callee is None:
            self._uses.append(callee := Use("computed"))
        callee.called = True
        callee.arguments = () if name == "CALL_FUNCTION_EX" else tuple(values[2:])
        self._stack.append(None)

    def _pop(self, count: int) -> Stack:
        """An exception handler starts on a stack that we have not seen, so it may run out."""
        return [self._stack.pop() if self._stack else None for _ in range(count)][::-1]

    def _after_jump(self, instruction: dis.Instruction) -> Stack:
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
        return self._stack[: max(len(self._stack) + effect, 0)] + [None] * effect


def _merge(stacks: list[Stack]) -> Stack:
    """Where paths meet, a slot is known only if all of them hold the same in it."""
    slots = zip(*map(reversed, stacks), strict=False)
    return [each[0] if len(set(each)) == 1 else None for each in slots][::-1]


def _operations(code: types.CodeType) -> Iterator[_Operation]:
    """With one name for all loads of a local or closure variable, and one for all stores."""
    cells = code.co_cellvars + code.co_freevars
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        # A cell is also loaded whole, to make a closure. That does not read its value.
        if verbs and ("DEREF" in name or ("FAST" in name and argument not in cells)):
            # Since Python 3.13, one instruction may stand for two.
            variables = argument if isinstance(argument, tuple) else (argument,)
            for verb, variable in zip(verbs, variables, strict=True):
                yield _Operation(f"{verb}_VARIABLE", variable, instruction)
        else:
            yield _Operation(name, argument, instruction)


def _assigned_once(code: types.CodeType, operations: list[_Operation]) -> set[str]:
    """The local variables that get one value, ahead of every line that reads them."""
    stores = Counter(each.argument for each in operations if each.name == "STORE_VARIABLE")
    first = {each.argument: each.name for each in operations[::-1] if "VARIABLE" in each.name}
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
    once = {name for name, n in stores.items() if n == 1 and first[name] == "STORE_VARIABLE"}
    return once.difference(given)
