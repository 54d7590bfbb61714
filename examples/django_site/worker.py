"""What `workerkit run` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import django
from django.db import close_old_connections
from queues import app

from workerkit import Message

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
django.setup()

from accounts.handlers import handlers  # noqa: E402  (models need `setup` first)

app.include(handlers)


@app.around
@contextmanager
def fresh_connections(_: Message) -> Iterator[None]:
    """What Django does around a request: drop this thread's connection if it is old or broken."""
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()
