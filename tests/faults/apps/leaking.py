"""The harness's app, keeping memory, a thread and a socket every so often, to test the soak."""

import itertools
import socket
import threading
from contextlib import nullcontext

from tests.faults.apps.fated import app

_kept, _calls = [], itertools.count()


@app.around
def leak(message):
    if next(_calls) % 20 == 0:
        _kept.append((b"x" * (1 << 19), socket.socketpair()))
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    return nullcontext()
