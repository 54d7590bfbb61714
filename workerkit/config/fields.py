"""The kinds of value that settings share."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter

from workerkit.durations import delay_seconds, seconds

_MAX_NAME_BYTES = 200  # leaves room for the suffixes of helper queues within AMQP's 255


def check_queue_name(name: str) -> str:
    """Raises ValueError for a name that some broker could not use."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ValueError(f"a queue name must be printable text, got {name!r}")
    if len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"a queue name can take {_MAX_NAME_BYTES} bytes at most")
    return name


def _timeout(value: Any) -> float | None:
    off = value is False or value is None or str(value).lower() == "false"
    return None if off else seconds(value)


def _size(value: Any) -> int:
    return int(TypeAdapter(ByteSize).validate_python(value))


AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)

Seconds = Annotated[float, BeforeValidator(seconds)]
PositiveSeconds = Annotated[float, Field(gt=0), BeforeValidator(seconds)]
Delay = Annotated[float, BeforeValidator(delay_seconds)]
Timeout = Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_timeout)]
Size = Annotated[int, Field(gt=0), BeforeValidator(_size)]
QueueName = Annotated[str, AfterValidator(check_queue_name)]
