"""Runs the chosen scenarios: sizes each run, interleaves the contenders, and keeps the results."""

import json
import math
import os
import platform
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from benchmarks import environments
from benchmarks.brokers import KINDS, Broker
from benchmarks.contenders import Contender
from benchmarks.processes import Failed
from benchmarks.report import describe
from benchmarks.scenarios import HEADLINE, Scenario
from benchmarks.trial import Figures, Trial
from benchmarks.workload import Job

SECONDS_OF_WORK = 2.0
PILOT = 1024
FEWEST = 64


class Cell(NamedTuple):
    broker: str
    scenario: Scenario
    contender: Contender

    @property
    def name(self) -> str:
        return f"{self.broker} {self.scenario.name} {self.contender.name}"


class Sizes:
    """How many messages make a run last long enough, learnt from the runs so far."""

    def __init__(self, path: Path | None, seconds: float) -> None:
        self._path, self._seconds = path, seconds
        self._rates = json.loads(path.read_text()) if path and path.exists() else {}
        self._counts: dict[str, int] = {}

    def count(self, cell: Cell) -> int:
        if cell.name not in self._counts:
            rate = self._rates.get(cell.name)
            self._counts[cell.name] = self._fitting(cell, rate) if rate else PILOT
        return self._counts[cell.name]

    def accepts(self, cell: Cell, rate: float) -> bool:
        """Learn from a run, and say whether it was long enough to count."""
        count = self._counts[cell.name]
        # A short run flatters a contender that takes it in one read, so growth is bounded.
        rate = self._rates[cell.name] = min(rate, 64 * count / self._seconds)
        if self._path:
            self._path.write_text(json.dumps(self._rates, indent=1))
        length = count / rate / self._seconds
        if not 0.5 <= length <= 1.4:
            self._counts[cell.name] = self._fitting(cell, rate)
        return length >= 0.5 or self._counts[cell.name] <= count

    def _fitting(self, cell: Cell, rate: float) -> int:
        # Counts come in steps, so that one fill can serve several runs.
        step = math.floor(2 * math.log2(rate * self._seconds)) / 2
        return min(max(round(2**step), FEWEST), cell.scenario.most)


@dataclass
class Runner:
    # None runs everything in this interpreter.
    python: str | None
    runs: int
    scale: float
    verbose: bool
    output: Path | None

    def run(self, cells: list[Cell]) -> dict[str, Any]:
        """Cells come sorted by broker, then scenario. Only one broker is up at a time."""
        self._interpreters = {
            contender: environments.prepare(contender, self.python)
            if self.python
            else sys.executable
            for contender in dict.fromkeys(cell.contender for cell in cells)
        }
        rates = environments.VENVS / "rates.json" if self.python else None
        self._sizes = Sizes(rates, SECONDS_OF_WORK * self.scale)
        self._results: dict[str, Any] = {
            "date": date.today().isoformat(),
            "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
            "scale": self.scale,
            "versions": environments.versions(self.python or sys.executable),
            "runs": [],
        }
        for name, on_broker in groupby(cells, lambda cell: cell.broker):
            with ExitStack() as stack:
                folder = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="workerkit-broker-")
                )
                broker = KINDS[name](Path(folder), stack)
                if broker.version:
                    self._results["versions"][name] = broker.version
                for _, rivals in groupby(on_broker, self._rivalry):
                    self._interleave(list(rivals), broker)
        return self._results

    @staticmethod
    def _rivalry(cell: Cell) -> str:
        """Cells that are compared take turns: a scenario's contenders, or a group's scenarios."""
        return cell.scenario.name if cell.scenario.group == HEADLINE else cell.scenario.group

    def _interleave(self, cells: list[Cell], broker: Broker) -> None:
        failed = set()
        for run in range(self.runs):
            turn = run % len(cells)
            for cell in cells[turn:] + cells[:turn]:
                if cell.name not in failed and not self._record(cell, broker):
                    failed.add(cell.name)

    def _record(self, cell: Cell, broker: Broker) -> bool:
        start = perf_counter()
        record: dict[str, Any] = {
            "scenario": cell.scenario.name,
            "broker": cell.broker,
            "contender": cell.contender.name,
        }
        try:
            record["count"], record["figures"] = self._measure(cell, broker)
            line = describe(record["figures"])
        except Exception as error:
            record["error"] = str(error) if isinstance(error, Failed) else repr(error)
            line = "\n".join([f"FAILED: {record['error']}", *getattr(error, "__notes__", [])])
        print(f"{cell.name:<38} [{perf_counter() - start:4.1f} s] {line}", file=sys.stderr)
        self._results["runs"].append(record)
        if self.output:
            self.output.write_text(json.dumps(self._results, indent=1) + "\n")
        return "error" not in record

    def _measure(self, cell: Cell, broker: Broker) -> tuple[int, Figures]:
        job = replace(cell.scenario.job, contender=cell.contender.name, verbose=self.verbose)
        if job.count or job.seconds:
            count = job.count if job.seconds else max(round(job.count * self.scale), FEWEST)
            job = replace(job, count=count, seconds=job.seconds * self.scale)
            return count, self._attempt(cell, broker, job)
        while True:
            count = self._sizes.count(cell)
            figures = self._attempt(cell, broker, replace(job, count=count))
            if self._sizes.accepts(cell, figures["rate"]):
                return count, figures

    def _attempt(self, cell: Cell, broker: Broker, job: Job) -> Figures:
        with Trial(job, broker, self._interpreters[cell.contender]) as trial:
            return cell.scenario.measure(trial)
