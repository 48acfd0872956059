"""Runs a chat template, which is a program from a stranger, within a budget of time and memory."""

import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from lora_kit.commands import LoraKitError

_TODAY = datetime.datetime(2025, 1, 1)  # examples must not change overnight
_SECONDS, _CHARACTERS = 5, 50_000_000  # for an empty chat; both grow with the chat
_STEP = 64  # what one pass of a loop, or one call, costs in characters
_BUILDERS = (nodes.Add, nodes.Concat, nodes.List, nodes.Tuple, nodes.Dict)
_PADDERS = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"))
_INDENTERS = frozenset(("indent", "expandtabs", "tojson", "wordwrap", "translate"))


class RunawayTemplateError(LoraKitError):
    def __init__(self) -> None:
        reason = "The model's chat template loops, or builds far more text than the chat holds."
        advice = "Fix the template, give another with --tokenizer, or use --template plain."
        super().__init__(f"{reason} {advice}", code="runaway_template", reason=reason)


class _Generation(Extension):
    """The tag with which a template marks an answer. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Scope:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """What it prints is charged, and Python's own attributes cannot be set on it."""

    def __init__(self, /, *values: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*values, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _refuse(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        _charged(object.__getattribute__(self, "__dict__"))
        return _charged(super().__repr__())


@dataclass
class _Budget:
    characters: float
    deadline: float


_budget: ContextVar[_Budget] = ContextVar("budget")


def run_template(source: str, variables: dict[str, Any]) -> str:
    """What transformers' `apply_chat_template` writes, given these variables."""
    allowance = 32 * _size(variables) + 4 * _STEP * min(len(variables["messages"]), 1000) ** 2
    token = _budget.set(_Budget(_CHARACTERS + allowance, time.thread_time() + _SECONDS + allowance / 2e7))
    try:
        return _compiled(source).render(variables)
    except (MemoryError, RecursionError):
        raise RunawayTemplateError from None
    finally:
        _budget.reset(token)


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> Any:
    environment = _environment()
    return environment.from_string(_Metering().visit(environment.parse(source)).set_environment(environment))


@functools.cache
def _environment() -> Any:
    """The sandbox that transformers documents for templates, in which whatever can grow is charged to the budget."""
    plain: Any = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    plain.filters["tojson"] = _to_json
    plain.globals |= {
        "raise_exception": _refuse,
        "namespace": _Namespace,
        "dict": lambda *a, **named: dict(*a, **named),
    }
    metered = plain.overlay(optimized=False)

    def call(context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        _step()
        if isinstance(owner, str | bytes | int):
            arguments = _estimate(function.__name__, (owner, *arguments), named)[1:]
        return _charged(plain.call(context, function, *arguments, **named))

    def operate(context: Any, operator: str, left: Any, right: Any) -> Any:
        _estimate(operator, (left, right), {})
        return plain.call_binop(context, operator, left, right)

    metered.call, metered.call_binop, metered.intercepted_binops = call, operate, frozenset(("*", "**", "%"))
    metered.globals = {name: value for name, value in plain.globals.items() if name != "lipsum"}
    metered.globals["strftime_now"] = lambda form: _TODAY.strftime(form)
    metered.filters = {name: _metered_filter(name, function) for name, function in plain.filters.items()}
    # Jinja runs a filter while it compiles, unless the filter takes the context.
    metered.filters["charged"] = pass_context(lambda _, value: _charged(value))
    metered.filters["stepped"] = pass_context(lambda _, items: _stepped(items))
    return metered


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> None:
    raise TemplateError(message)


class _Metering(NodeTransformer):
    def generic_visit(self, node: Any, *arguments: Any, **named: Any) -> Any:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("stepped", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [_charging(child) for child in node.nodes]
        elif isinstance(node, nodes.Add) and isinstance(node.left, nodes.Filter) and node.left.name == "charged":
            node.left = node.left.node or node.left  # a chain of additions is charged once
        return _charging(node) if isinstance(node, _BUILDERS) and getattr(node, "ctx", "load") == "load" else node


def _charging(node: Any) -> Any:
    return node if isinstance(node, nodes.Filter) and node.name == "charged" else _through("charged", node)


def _through(name: str, node: Any, *arguments: Any) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


def _metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*arguments: Any, **named: Any) -> Any:
        return _charged(function(*arguments[:skipped], *_estimate(name, arguments[skipped:], named), **named))

    return metered


def _estimate(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """Charge in advance for an operation whose result can be far larger than its arguments, and return those."""
    if name == "join":
        arguments = tuple(list(each) if isinstance(each, Iterator) else each for each in arguments)
    subject, *others = (*arguments, *named.values())
    if name == "*":
        count, repeated = (subject, others[0]) if isinstance(subject, int) else (others[0], subject)
        _spend(count.bit_length() ** 2 // _STEP if isinstance(repeated, int | float) and isinstance(count, int) else 0)
        _spend(count * _size(repeated) if isinstance(repeated, str | bytes | list | tuple) else 0)
    elif name == "**" and isinstance(subject, int):
        _spend(_STEP * subject.bit_length() * others[0])
    elif name in ("%", "format", "format_map") and isinstance(subject, str):
        widths = re.findall(r"\d{1,18}", subject + (str(others) if re.search(r"\*|:[^}]*\{", subject) else ""))
        _spend(sum(map(int, widths)) + (subject.count("%") + subject.count("{")) * _size(others))
    elif name == "replace" and len(others) > 1:
        _spend(str(subject).count(str(others[0])) * _size(others[1]))
    elif name == "join" and others:
        separator, items = (subject, others[0]) if isinstance(subject, str) else (others[0], subject)
        _spend(_size(separator) * len(items) if hasattr(items, "__len__") else 0)
    elif others and (name in _PADDERS or name in _INDENTERS):
        widest = max(abs(each) if isinstance(each, int) else _size(each) for each in others)
        _spend(widest * (_size(subject) if name in _INDENTERS and widest > _STEP else 1))
    return arguments


def _stepped(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _step() -> None:
    _spend(_STEP)
    if time.thread_time() > _budget.get().deadline:
        raise RunawayTemplateError


def _charged(value: Any) -> Any:
    _spend(_size(value))
    return value


def _spend(characters: float) -> None:
    budget = _budget.get()
    budget.characters -= max(characters, 0)
    if budget.characters < 0:
        raise RunawayTemplateError


def _size(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return 8 + sum(map(_size, value.values()))
    return 8 + sum(map(_size, value)) if isinstance(value, list | tuple) else 8
