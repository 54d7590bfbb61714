"""One run: messages flow through a stage while a seeded series of faults strikes it."""

import random
import time
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from tests.faults.faults import FAULTS, schedule
from tests.faults.stage import Result, Stage

_ROUND = 1.5  # seconds over which one fault's share of the messages is published
_TRICKLE = 300  # messages a second, once a round has outlasted its share


class Blow(NamedTuple):
    kind: str
    running: int  # the victim's handler calls, just before
    unfinished: int  # confirmed messages that had not had their last run, just after
    errors: int  # reported to workers and the publisher before the next fault


@dataclass
class Report:
    title: str
    seconds: float
    blows: list[Blow]
    result: Result

    def __str__(self):
        result, problems = self.result, self.result.problems
        lines = [
            f"{self.title}: {result.confirmed:,} confirmed messages through "
            f"{len(self.blows)} faults in {self.seconds:.0f} s",
            f"{'fault':16}{'times':>6}{'handlers running':>20}{'messages in flight':>22}"
            f"{'errors seen':>14}",
            f"{'':22}{'least, median':>20}{'least, median':>22}",
        ]
        for kind in sorted({blow.kind for blow in self.blows}):
            _, running, unfinished, errors = zip(
                *(blow for blow in self.blows if blow.kind == kind), strict=True
            )
            lines.append(
                f"{kind:16}{len(errors):6}{_spread(running):>20}{_spread(unfinished):>22}"
                f"{sum(errors):14}"
            )
        lines.append(
            f"{result.runs:,} handler runs, of which {result.repeated_runs:,} were duplicates; "
            f"{result.dead:,} dead letters, and {result.repeated_letters:,} duplicates of them"
        )
        lines += [f"FAILED, {what}: {len(them):,} {them[:8]}" for what, them in problems.items()]
        if not problems:
            lines.append("None lost, stranded, early, past its attempts or wrongly dead-lettered.")
        return "\n".join(lines)


def _spread(values):
    return f"{min(values):,}, {median(values):,.0f}"


def run(site, folder, queue, *, messages, faults, seed, kinds=(), workers=3, say=lambda _: None):
    """At least `messages` are confirmed: more, if the faults take longer than those last.

    The seed fixes the faults, their order and their lengths; the timing is the machine's.
    """
    began, blows = time.monotonic(), []
    rate = max(messages / max(faults, 1) / _ROUND, _TRICKLE)
    with Stage(site, folder, queue, workers=workers, seed=seed) as stage:
        for index, kind in enumerate(schedule(site.name, faults, random.Random(seed), kinds)):
            quota = messages * (index + 1) // faults
            stage.feed(quota, rate, _TRICKLE)
            chance = random.Random(f"{seed}/{index}")
            blows.append(_strike(stage, kind, messages // faults // 3, chance))
            stage.wait(lambda: stage.fed >= quota, "work to resume")  # noqa: B023
            say(f"{time.monotonic() - began:5.0f} s {stage.checker.confirmed:9,}  {blows[-1]}")
        stage.feed(messages, rate if faults else messages)
        result = stage.conclude()
    totals = [blow.errors for blow in blows] + [stage.errors]
    blows = [blow._replace(errors=totals[i + 1] - totals[i]) for i, blow in enumerate(blows)]
    return Report(f"{site.name}, seed {seed}", time.monotonic() - began, blows, result)


def _strike(stage, kind, burst, chance):
    """In the middle of a burst, when sends, takes and settlements are all under way."""
    time.sleep(chance.uniform(0.1, 0.3))
    preference, runs = chance.sample(stage.workers, len(stage.workers)), stage.checker.runs
    stage.wait(lambda: stage.checker.runs > runs, "work to resume")
    stage.burst(burst)
    time.sleep(chance.uniform(0.04, 0.12))
    runs = stage.checker.runs

    def busy_worker():
        if stage.checker.runs > runs:
            return next(((each, count) for each in preference if (count := each.running)), None)
        return None

    victim, running = stage.wait(busy_worker, "a worker to be busy")
    errors = stage.errors
    with FAULTS[kind].strike(stage, victim, chance) as seconds:
        unfinished = stage.checker.unfinished
        time.sleep(seconds)
    return Blow(kind, running, unfinished, errors)
