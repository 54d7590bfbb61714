"""Reads a handler's signature once, so that each call only has to fill it in."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError

from workerkit.errors import ConfigError
from workerkit.events import Subscription
from workerkit.message import Message
from workerkit.runtime.payloads import Decoder, decoder_for, is_hint_for

# What a parameter can ask for, as positions in the triple that `Handler.arrange` takes.
_PAYLOAD, _MESSAGE, _SUBSCRIPTION = range(3)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)


@dataclass(frozen=True)
class Registration:
    """A decorated function. Its annotations may name things that are not defined yet."""

    queue: str
    function: Callable[..., Any]
    settings: Mapping[str, Any]
    decode: Decoder | None
    batch: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise self.error("is not callable")
        if is_generator(self.function):
            raise self.error("is a generator, whose body would never run: remove `yield`")
        if self.decode is not None and (not callable(self.decode) or is_async(self.decode)):
            raise self.error("needs a plain function as `decode`")
        if not self.batch and self.settings.keys() & {"size", "wait"}:
            raise self.error("sets `size` or `wait`, which only a batch_handler has")

    @property
    def name(self) -> str:
        return name_of(self.function)

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"the handler {self.name} of queue {self.queue!r} {problem}")


class Handler:
    """A function, to be called as `function(*arrange((payload, message, subscription)))`.

    For a batch handler the payload and the message are lists.
    """

    def __init__(self, registration: Registration) -> None:
        self._registration = registration
        self.name = registration.name
        self.batch = registration.batch
        self.is_async = is_async(registration.function)
        self.decode: Decoder = registration.decode or bytes

        wanted: list[int] = []
        keywords: list[str] = []
        skipped = False
        for parameter in signature_of(registration.function).parameters.values():
            want = self._want(parameter, has_payload=_PAYLOAD in wanted)
            if want is None:
                skipped = True
                continue
            wanted.append(want)
            if skipped or parameter.kind not in _POSITIONAL:
                keywords.append(parameter.name)
        if registration.decode and _PAYLOAD not in wanted:
            raise registration.error("has a `decode` but no payload parameter")
        self.arrange = _picker(wanted)
        self.function = _with_keywords(registration.function, keywords)

    def _want(self, parameter: Parameter, *, has_payload: bool) -> int | None:
        if parameter.kind is Parameter.VAR_KEYWORD:
            return None
        optional = parameter.default is not Parameter.empty
        optional = optional or parameter.kind is Parameter.VAR_POSITIONAL
        hint = self._hint(parameter)
        if is_hint_for(hint, Subscription):
            return _SUBSCRIPTION
        if (
            has_payload
            and not is_hint_for(hint, Message)
            and not is_hint_for(_item_of(hint), Message)
        ):
            if optional:
                return None
            raise self._registration.error(
                f"has a second payload parameter, {parameter.name!r}: annotate it as Message or "
                "Subscription, or give it a default"
            )
        if self.batch:
            hint = _item_of(hint)
            if hint is None:
                raise self._registration.error(f"must take {parameter.name!r} as a list")
        elif is_hint_for(_item_of(hint), Message):
            raise self._registration.error("takes a list of Message: make it a batch_handler")
        if is_hint_for(hint, Message):
            return _MESSAGE
        self.decode = self._registration.decode or self._decoder(parameter.name, hint)
        return _PAYLOAD

    def _hint(self, parameter: Parameter) -> Any:
        if parameter.annotation is Parameter.empty:
            return Any
        # One at a time: the return annotation may name what only a type checker imports.
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        names = getattr(inspect.unwrap(_target(self._registration.function)), "__globals__", {})
        try:
            return get_type_hints(holder, names, include_extras=True)["hint"]
        except Exception as error:
            if parameter.default is not Parameter.empty and self.decode is not bytes:
                return Any  # not ours to fill in
            raise self._registration.error(
                f"has an annotation on {parameter.name!r} that cannot be resolved: {error}"
            ) from None

    def _decoder(self, name: str, hint: Any) -> Decoder:
        try:
            return decoder_for(hint)
        except (PydanticUserError, NameError) as error:
            problem = str(error).splitlines()[0]
            raise self._registration.error(
                f"has an annotation on {name!r} that pydantic cannot validate: {problem}"
            ) from None


def is_async(function: Callable[..., Any]) -> bool:
    """A plain wrapper around an async function counts as plain: it may block before it returns."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(_target(function))


def is_generator(function: Callable[..., Any]) -> bool:
    target = _target(function)
    return inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(_target(function), "__qualname__", repr(function))


def _target(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function behind a partial or a callable object."""
    while isinstance(function, functools.partial):
        function = function.func
    plain = inspect.isroutine(function) or hasattr(function, "__wrapped__")
    return function if plain or not callable(function) else type(function).__call__


def signature_of(function: Callable[..., Any], **options: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(function, **options)


def _item_of(hint: Any) -> Any:
    """The `X` of `list[X]`; None if the hint is not a list."""
    if hint is Any or hint is list:
        return Any
    if get_origin(hint) in (list, Sequence):
        return next(iter(get_args(hint)), Any)
    return None


def _picker(positions: list[int]) -> Callable[[tuple[Any, Any, Any]], tuple[Any, ...]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    # With fewer than two positions, only a slice makes `itemgetter` return a tuple.
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _with_keywords(function: Callable[..., Any], keywords: list[str]) -> Callable[..., Any]:
    """The function, taking by position the last values that it wants by name."""
    if not keywords:
        return function
    split = -len(keywords)
    return lambda *values: function(
        *values[:split], **dict(zip(keywords, values[split:], strict=True))
    )
