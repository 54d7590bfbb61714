"""A process that the harness started, and what it costs together with its children."""

import json
import os
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import asdict

import psutil

from benchmarks.environments import ROOT
from benchmarks.workload import JOB_VARIABLE, Job


class Failed(Exception):
    """A run did not do its work, so it has no figures."""


class Child:
    def __init__(self, command: list[str], job: Job) -> None:
        self.peak_memory = 0
        self._command = command
        # A broker or a setting named in the caller's environment must not reach a contender.
        foreign = ("WORKERKIT_", "CELERY_", "OTEL_", "dramatiq_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        environment[JOB_VARIABLE] = json.dumps(asdict(job))
        environment["WORKERKIT_CONFIG"] = os.path.join(job.folder, "workerkit.toml")
        handle, self._log = tempfile.mkstemp(".log", dir=job.folder)
        with open(handle, "wb") as log:
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._family = [psutil.Process(self._process.pid)]

    def find_children(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._family[1:] = self._family[0].children(recursive=True)

    def sample(self) -> float:
        """Note the memory in use, and return the CPU seconds used so far."""
        memory, cpu = 0, 0.0
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                memory += process.memory_info().rss
                cpu += sum(process.cpu_times()[:2])
        self.peak_memory = max(self.peak_memory, memory)
        return cpu

    def has_finished(self) -> bool:
        """Whether it has exited. Raises if it did so with an error."""
        if status := self._process.poll():
            raise Failed(f"`{' '.join(self._command[2:])}` exited with {status}")
        return status is not None

    def output(self) -> str:
        with open(self._log, encoding="utf-8", errors="replace") as log:
            return log.read()

    def kill(self) -> None:
        if self._process.poll() is None:
            self.find_children()
        for process in self._family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
