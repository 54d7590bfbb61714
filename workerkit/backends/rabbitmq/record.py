"""What workerkit remembers of a message: JSON in the one annotation `x-opt-workerkit`."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from workerkit.message import Cause

KEY = "x-opt-workerkit"
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Time = Annotated[float, Field(ge=0, lt=2**35)]
_dump = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Record(TypedDict, total=False):
    v: Literal[1]
    queue: str  # the counts and the death are this queue's, and mean nothing in another
    history: tuple[_Count, _Count, _Count, _Count, _Count, bool, bool]
    counted: _Count  # how much of the broker's delivery-count `history` accounts for
    origin: tuple[str | None, str | None]  # the exchange and key of the first publish
    id: str  # for a message that came without one
    keys: list[str]  # of the annotations, oldest first
    loose: dict[str, float | None]  # annotations that a `modified` outcome cannot carry
    priority: Annotated[int, Field(ge=0, le=255)]  # set aside on the ladder
    due: _Time  # when a native delay ends
    alone: str  # tells a copy in NAME.alone from other workers'
    death: tuple[Cause, str, _Count, _Time, str | None, str | None]
    doomed: bool  # on its way through the queue to the queue's own dead-letter exchange


_validate = TypeAdapter(Record).validate_json


def load(stored: Any) -> Record:
    """Empty for anything that workerkit did not write, in this version of the format."""
    try:
        record = _validate(stored) if isinstance(stored, str) else Record()
    except ValidationError:
        return Record()
    return record if "v" in record else Record()


def dump(record: Record) -> str:
    # An error's text can hold lone surrogates, which AMQP's strings cannot.
    return _dump({"v": 1, **record}).encode(errors="replace").decode()
