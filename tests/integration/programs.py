"""Other programs, run as a user would run them."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.brokers import wait_until


def _environment(extra):
    return os.environ | {"NO_PROXY": "127.0.0.1", "PYTHONUNBUFFERED": "1"} | extra


def python(folder, *arguments, status=0, **environment):
    """Run Python to its end, and return all that it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=_environment(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=120,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class Running:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def wait_for(self, condition, what):
        def came():
            assert self.process.poll() is None, self.output
            return condition()

        wait_until(came, what)

    def prints(self, text):
        self.wait_for(lambda: text in self.output, repr(text))

    def listens(self, port):
        def answers():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        self.wait_for(answers, f"port {port}")


@contextmanager
def running(folder, *arguments, **environment):
    """Run Python for the length of the block, then have it shut down."""
    with TemporaryDirectory() as logs, (log := Path(logs, "log")).open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=_environment(environment),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        try:
            yield Running(process, log)
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log.read_text(encoding="utf-8"))  # shown if the test fails
