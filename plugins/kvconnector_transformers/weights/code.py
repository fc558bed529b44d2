"""Inspects Python functions that a model holds or runs: where they come from, what they use, and what they assign."""

import dis
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_KNOWN_PACKAGES = ("accelerate", "peft", "torch", "transformers")


def is_foreign(function: Any) -> bool:
    """Say whether `function` is from none of the packages that are known to patch a model without changing its KV."""
    while isinstance(function, functools.partial):
        function = function.func
    plain = getattr(function, "__func__", function)
    # `functools.wraps` copies `__module__`, but not the globals.
    return str(getattr(plain, "__globals__", {}).get("__name__")).partition(".")[0] not in _KNOWN_PACKAGES


def name(code: Any) -> str:
    """Name a class or a function. That of a foreign function covers its bytecode, as all lambdas share a name."""
    qualified = str(getattr(code, "__qualname__", ""))
    if isinstance(code, types.FunctionType) and is_foreign(code):
        return f"{qualified} {_digest(code.__code__)}"
    return qualified


def captured(code: Any) -> list[Any]:
    """Return the values that a function or a method refers to: its object, its defaults and its closure.

    For a foreign function they include the global variables that it names, and the functions of its own module.
    """
    if isinstance(code, types.MethodType):
        return [code.__self__, code.__func__]
    if not isinstance(code, types.FunctionType):
        return []
    found = [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values()]
    for cell in code.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            found.append(cell.cell_contents)
    if is_foreign(code):
        named = (code.__globals__.get(variable) for variable in _operands(code.__code__, "LOAD_GLOBAL"))
        found += [value for value in named if getattr(value, "__globals__", code.__globals__) is code.__globals__]
    return found


@functools.lru_cache(maxsize=1024)
def assigned_by_forward(kind: type) -> frozenset[str]:
    """Return the attributes that the class's `forward` assigns, itself or through the class's other methods."""
    assigned: set[str] = set()
    waiting, visited = {"forward"}, {"__init__"}
    while waiting:
        visited.add(method := waiting.pop())
        for function in (inspect.unwrap(vars(base)[method]) for base in kind.__mro__ if method in vars(base)):
            if isinstance(function, types.FunctionType):
                assigned.update(_operands(function.__code__, "STORE_ATTR"))
                waiting |= {used for part in _parts(function.__code__) for used in part.co_names} - visited
    return frozenset(assigned)


@functools.lru_cache(maxsize=1024)
def _operands(code: types.CodeType, operation: str) -> tuple[str, ...]:
    steps = (step for part in _parts(code) for step in dis.get_instructions(part))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname == operation))


def _digest(code: types.CodeType) -> str:
    described = [(part.co_code, part.co_names, list(map(_constant, part.co_consts))) for part in _parts(code)]
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _constant(value: Any) -> Any:
    """Leave out what differs between processes: the address of nested code, and the order of a set."""
    if isinstance(value, types.CodeType):
        return value.co_name
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _parts(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _parts(constant)
