"""The procedures that scenarios follow. Each takes a fresh trial and returns its figures."""

import json
import statistics
import time
from collections import Counter
from dataclasses import replace
from time import perf_counter

from benchmarks.brokers import Counts
from benchmarks.processes import Child, Failed
from benchmarks.trial import MB, WORKERKIT_APP, Figures, Trial
from benchmarks.workload import QUEUE, WARM_UP, Ledger, payloads

WORKERS = 4


def drain(trial: Trial) -> Figures:
    trial.fill()
    return trial.drain()


def publish(trial: Trial) -> Figures:
    publisher = trial.agent("publish")
    answer = trial.answer(publisher)
    trial.expect(Counts(int(answer["sent"] + answer["untimed"])))
    return {
        "rate": answer["sent"] / answer["seconds"],
        "cpu": answer["cpu"] / answer["sent"] * 1e6,
        "memory": publisher.peak_memory / MB,
    }


def latency(trial: Trial) -> Figures:
    """From just before the publish call to the handler, in another process."""
    ledger = Ledger.create(trial.job)
    worker = trial.agent("work")
    # The publisher goes on only once each message has been handled.
    sent = int(trial.answer(trial.agent("trickle"))["sent"])
    trial.check_settled([worker])
    times = sorted((ledger.ended[n] - ledger.began[n]) * 1000 for n in range(WARM_UP, sent))
    return {"median": statistics.median(times), "p99": times[len(times) * 99 // 100]}


def idle(trial: Trial) -> Figures:
    """One message for each queue proves that the worker is up; then it has nothing to do."""
    count = trial.job.queues
    trial.fill(count=count)
    ledger = Ledger.create(replace(trial.job, count=count))
    worker = trial.agent("work", count=count)
    memory = trial.watch(ledger, worker)["memory"]
    time.sleep(1)
    before, start = worker.sample(), perf_counter()
    time.sleep(trial.job.seconds)
    share = (worker.sample() - before) / (perf_counter() - start)
    trial.fill(count=count)  # a worker that had died or detached would look idle too
    trial.expect(Counts())
    trial.check_settled([worker])
    return {"idle": share * 100, "memory": memory}


def shares(trial: Trial) -> Figures:
    """A burst of slow work reaches several idle workers."""
    ledger = Ledger.create(trial.job)
    numbers = range(1, WORKERS + 1)
    workers = [trial.agent("work", worker=number) for number in numbers]
    trial.wait(lambda: len(list(trial.folder.glob("ready-*"))) == WORKERS, "the workers")
    trial.fill()
    trial.watch(ledger, workers[0])
    trial.check_settled(workers)
    taken = Counter(ledger.by)
    percent = [taken[number] / ledger.count * 100 for number in numbers]
    return {"least": min(percent), "most": max(percent)}


def beside_delays(trial: Trial, timed: float) -> Figures:
    """Drain `timed` times as many messages as are delayed."""
    trial.fill()
    # RabbitMQ keeps delays in queues that the harness does not count.
    if trial.broker.name != "rabbitmq":
        trial.expect(Counts(trial.job.count))
    return _drain_beside_the_rest(trial, timed)


def beside_dead_letters(trial: Trial, timed: float) -> Figures:
    """Drain `timed` times as many messages as are dead."""
    trial.fill()
    trial.drain(Counts(dead=trial.job.count), style="discard")
    return _drain_beside_the_rest(trial, timed)


def _drain_beside_the_rest(trial: Trial, timed: float) -> Figures:
    left, count = trial.broker.count(trial.job), round(trial.job.count * timed)
    trial.fill(count=count, delay=None)
    return trial.drain(left, count=count)


def _command(trial: Trial, *arguments: str) -> tuple[float, Child]:
    """Run a `workerkit` command to its end, and time it with its start-up."""
    start = perf_counter()
    child = trial.start("workerkit", *arguments)
    trial.wait(child.has_finished, arguments[0], tick=0.005)
    return perf_counter() - start, child


def dead_summary(trial: Trial) -> Figures:
    count = _make_dead_letters(trial)
    seconds, child = _command(trial, "dead", "summary", QUEUE)
    if missing := [word for word in ("KeyError", "ValueError") if word not in child.output()]:
        raise Failed(f"the summary leaves out {', '.join(missing)}")
    trial.expect(Counts(dead=count))
    return {"rate": count / seconds, "seconds": seconds, "memory": child.peak_memory / MB}


def dead_redrive(trial: Trial) -> Figures:
    """Move the third of the letters that were discarded."""
    count = _make_dead_letters(trial)
    seconds, child = _command(trial, "dead", "redrive", QUEUE, "--cause", "discarded")
    moved = len(range(0, count, 3))
    trial.expect(Counts(moved, count - moved))
    return {"rate": moved / seconds, "seconds": seconds, "memory": child.peak_memory / MB}


def _make_dead_letters(trial: Trial) -> int:
    trial.fill()
    trial.drain(Counts(dead=trial.job.count))
    return trial.job.count


def send_file(trial: Trial) -> Figures:
    """`workerkit send --file`, and then a program that gives `publish_many` the same messages."""
    job, path = trial.job, trial.folder / "orders.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number in range(0, job.count, 10_000):
            orders = payloads(range(number, min(number + 10_000, job.count)), job.size)
            file.writelines(json.dumps(order, separators=(",", ":")) + "\n" for order in orders)
    seconds, child = _command(trial, "send", QUEUE, "--file", str(path))
    trial.expect(Counts(job.count))
    trial.broker.reset(job)
    start = perf_counter()
    trial.fill()
    slowdown = seconds / (perf_counter() - start)
    trial.expect(Counts(job.count))
    return {"rate": job.count / seconds, "slowdown": slowdown, "memory": child.peak_memory / MB}


def start_help(trial: Trial) -> Figures:
    return _warm_start(trial, "--help")


def start_check(trial: Trial) -> Figures:
    Ledger.create(trial.job)
    return _warm_start(trial, "check", WORKERKIT_APP)


def _warm_start(trial: Trial, *arguments: str) -> Figures:
    _command(trial, *arguments)
    return {"seconds": _command(trial, *arguments)[0]}
