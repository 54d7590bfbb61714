import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from workerkit.policy import format_traceback, holds_input, summarize

SECRET = "4111-secret"


class Card(BaseModel):
    kind: Literal["card"]


class Cash(BaseModel):
    kind: Literal["cash"]


class Order(BaseModel, extra="forbid"):
    total: int
    note: str
    payment: Card | Cash = Field(discriminator="kind")
    counts: dict[str, int]

    @field_validator("note")
    @classmethod
    def _quote(cls, note):
        raise ValueError(f"bad note {note}")


def caught(function, *args):
    with pytest.raises(Exception) as info:
        function(*args)
    return info.value


def invalid():
    order = {"total": SECRET, "note": SECRET, "payment": {"kind": SECRET}, "counts": {SECRET: "x"}}
    return caught(Order.model_validate, {**order, "secret": 1})


def linked(outer, **links):
    for name, inner in links.items():
        setattr(outer, f"__{name}__", inner)
    return outer


@pytest.mark.parametrize(
    "make",
    [
        invalid,
        lambda: caught(Order.model_validate_json, SECRET),
        lambda: caught(bytes.decode, SECRET.encode() + b"\xff"),
    ],
)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda error: error,
        lambda error: linked(OSError("outer"), cause=error),
        lambda error: linked(OSError(f"bad: {error}"), context=error),
        lambda error: linked(OSError(repr(error)), context=error, suppress_context=True),
        lambda error: linked(OSError(), cause=error, notes=[repr(error)]),
        lambda error: OSError(error),
        lambda error: ExceptionGroup("many", [OSError(), ExceptionGroup("one", [error])]),
    ],
)
def test_input_is_never_rendered(make, wrap):
    error = wrap(make())
    assert holds_input(error)
    assert "secret" not in summarize(error) + format_traceback(error)


def test_a_validation_error_still_says_what_is_wrong():
    assert summarize(invalid()).startswith(
        "pydantic.ValidationError: total: Input should be a valid integer"
    )
    assert summarize(linked(OSError("disk full"), context=invalid())) == "OSError: disk full"


def test_an_ordinary_error_is_shown_with_its_causes():
    error = linked(OSError("outer"), cause=caught(json.loads, "{"), notes=["a note"])
    error.__cause__.__context__ = error
    assert not holds_input(error)
    assert summarize(error.__cause__).startswith("json.decoder.JSONDecodeError: Expecting")
    text = format_traceback(error)
    assert text.index("in raw_decode") < text.index("direct cause") < text.index("outer\na note")


def test_text_is_bounded_printable_and_encodable():
    error = OSError("\x1b[2J\n\ud800" * 100_000)
    for _ in range(2000):
        error = linked(OSError(*error.args), cause=error)
    line, text = summarize(error), format_traceback(error)
    assert line.isprintable()
    assert len(line.encode()) <= 500
    assert len(text.encode()) <= 8000
    assert "\x1b" not in text
