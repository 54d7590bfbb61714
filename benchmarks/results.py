"""Saved runs, gathered by scenario, broker and contender."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from benchmarks.contenders import is_peer

# Each figure's heading, in the order of the columns.
HEADINGS = {
    "rate": "messages/s",
    "median": "median ms",
    "p99": "99th ms",
    "seconds": "seconds",
    "slowdown": "times `publish_many`",
    "idle": "% of a core",
    "least": "least share %",
    "most": "largest share %",
    "cpu": "CPU µs/message",
    "memory": "peak MB",
}
# The figures on which contenders are ranked.
RANKED = ("rate", "median", "p99")


@dataclass
class Series:
    """The runs of one contender in one scenario on one broker. One failure voids them all."""

    values: dict[str, list[float]] = field(default_factory=dict)
    error: str | None = None

    def median(self, figure: str) -> float | None:
        if self.error or figure not in self.values:
            return None
        return statistics.median(self.values[figure])

    def merit(self, figure: str) -> float:
        """Higher is better; 0 if there is no such figure."""
        value = self.median(figure)
        return 0.0 if not value else value if figure == "rate" else 1 / value


Table = dict[str, Series]
Results = dict[tuple[str, str], Table]


def gather(files: list[dict[str, Any]]) -> Results:
    """A later file replaces a scenario on a broker whole, so no ratio spans two sittings."""
    results: Results = {}
    for file in files:
        found: Results = defaultdict(lambda: defaultdict(Series))
        for run in file["runs"]:
            series = found[run["scenario"], run["broker"]][run["contender"]]
            series.error = series.error or run.get("error")
            for figure, value in run.get("figures", {}).items():
                series.values.setdefault(figure, []).append(value)
        results |= {key: dict(table) for key, table in found.items()}
    return results


def best_peer(table: Table, figure: str) -> str | None:
    peers = [name for name, series in table.items() if is_peer(name) and series.merit(figure)]
    return max(peers, key=lambda name: table[name].merit(figure), default=None)


def number(value: float) -> str:
    """Three significant digits, which is more than the noise allows."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
