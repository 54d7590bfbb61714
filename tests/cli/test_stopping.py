"""Signals, rolling deploys and reloads."""

import os
import signal
import time

import pytest

from tests.brokers import wait_until
from tests.cli.conftest import is_gone, posix_only

pytestmark = posix_only
modes = pytest.mark.parametrize("mode", [(), ("--in-process",)], ids=["supervised", "in-process"])


def test_a_rolling_deploy_under_load_runs_each_message_once(any_project):
    project, published = any_project, 0

    def load_until(condition):
        def feed():
            nonlocal published
            if published - len(project.events("finished")) < 300:
                project.publish(*({"n": published + n, "sleep": 0.02} for n in range(200)))
                published += 200
            return condition()

        wait_until(feed, "the deploy's next step")

    def busy(concurrency):
        pids = {e["pid"] for e in project.events("created") if e["concurrency"] == concurrency}
        return pids & {event["pid"] for event in project.events("finished")}

    project.configure("[worker]\nprocesses = 2\n[queues.QUEUE]\nconcurrency = 4")
    old = project.start("run")
    load_until(lambda: len(busy(4)) == 2)
    project.configure("[queues.QUEUE]\nconcurrency = 5")
    old.signal(signal.SIGHUP)
    load_until(lambda: busy(5) and all(map(is_gone, busy(4))))
    project.configure("[queues.QUEUE]\nconcurrency = 6")
    new = project.start("run")
    load_until(lambda: busy(6))
    old.signal(signal.SIGTERM)
    load_until(lambda: old.process.poll() is not None)
    old.exits()
    project.wait_for("finished", published)
    new.stop()

    assert sorted(event["n"] for event in project.events("started")) == list(range(published))
    assert {event["attempt"] for event in project.events("finished")} == {1}
    [stats] = project.json("status")
    assert not any(stats[state] for state in ("ready", "delayed", "held", "dead"))


@pytest.mark.parametrize(
    ("file", "text", "why"),
    [
        ("workerkit.toml", "[worker]\nproceses = 2", "did you mean 'processes'"),
        ("shop.py", "import no_such_library", "no_such_library"),
    ],
)
def test_a_failed_reload_leaves_the_old_workers_running(project, file, text, why):
    run = project.start("run")
    [worker] = project.wait_for("created")
    project.write(file, text)
    run.signal(signal.SIGHUP)
    run.wait_for(why)
    assert "not reloaded" in run.output
    project.publish({})
    assert project.wait_for("finished")[0]["pid"] == worker["pid"]
    run.stop()


def test_a_reload_hands_over_a_queue_that_allows_one_consumer(any_project):
    project = any_project
    project.configure("[queues.QUEUE]\nsequence = true")
    run = project.start("run")
    [old] = project.wait_for("created")
    run.signal(signal.SIGHUP)
    run.wait_for("reloaded")
    wait_until(lambda: is_gone(old["pid"]), "the old process to end")
    project.publish({"n": 1}, headers={"seq": 1})
    project.wait_for("finished")
    run.stop()


def test_reload_follows_code_and_settings(project):
    run = project.start("run", "--reload")
    project.wait_for("created")

    def edit_until(edit, condition):
        """Again and again, since the watcher starts in its own time."""
        edit()
        edited = time.monotonic()

        def noticed():
            nonlocal edited
            if time.monotonic() > edited + 10:
                edit()
                edited = time.monotonic()
            return condition()

        wait_until(noticed, "a reload")

    edit_until(
        lambda: project.configure("[queues.QUEUE]\nconcurrency = 3"),
        lambda: any(event["concurrency"] == 3 for event in project.events("created")),
    )
    code = (project.folder / "shop.py").read_text()
    edit_until(
        lambda: project.write("shop.py", code.replace('"created"', '"edited"')),
        lambda: project.events("edited"),
    )
    run.stop()


@modes
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_drains(project, mode, number):
    project.configure("[queues.QUEUE]\nconcurrency = 1")
    project.publish({"n": 0, "do": "wait"}, {"n": 1})
    run = project.start("run", *mode)
    project.wait_for("started")
    os.killpg(run.process.pid, number)
    run.wait_for("stopping")
    wait_until(lambda: project.json("status")[0]["ready"] == 1, "the other to be handed back")
    project.write("go", "")
    run.exits()
    assert project.events("finished")[0]["n"] == 0
    assert project.events("left")
    assert "Traceback" not in run.output


@modes
def test_what_outlasts_the_shutdown_timeout_is_handed_back(project, mode):
    project.configure("[worker]\nshutdown_timeout = 0.1")
    project.publish({"do": "wait"})
    run = project.start("run", *mode)
    project.wait_for("started")
    run.stop()
    assert [message.attempt for message in project.take(1)] == [1]


@modes
def test_a_second_signal_stops_at_once(project, mode):
    project.configure('[worker]\nshutdown_timeout = "1h"')
    project.publish({"do": "wait"})
    run = project.start("run", *mode)
    [started] = project.wait_for("started")
    run.signal(signal.SIGINT)
    run.wait_for("stopping")
    time.sleep(0.1)  # any sooner, and it counts as an echo of the first
    run.signal(signal.SIGINT)
    run.exits(130)
    assert is_gone(started["pid"])


@modes
@pytest.mark.parametrize("stage", ["import", "lifespan"])
def test_a_signal_during_start_up_exits_cleanly(project, mode, stage):
    project.write("hold-lifespan", "")
    project.write("slow.py", "import shop, time\nshop.record('entering')\ntime.sleep(600)")
    run = project.start("run", "slow.py" if stage == "import" else "shop", *mode)
    project.wait_for("entering")
    run.stop()
    assert "Traceback" not in run.output


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_signals_before_the_arguments_are_read(project, name):
    project.write("typer.py", "import shop, time\nshop.record('entering')\ntime.sleep(600)")
    run = project.start("run")
    project.wait_for("entering")
    run.signal(signal.SIGHUP)
    run.signal(getattr(signal, name))
    run.exits()
    assert run.output == ""


def test_a_child_that_will_not_exit_is_killed(project):
    project.configure("[worker]\nshutdown_timeout = 0")
    project.publish({"do": "hold the GIL"})
    run = project.start("run")
    [started] = project.wait_for("started")
    run.stop()
    assert is_gone(started["pid"])


@modes
def test_the_app_can_end_the_run(project, mode):
    project.publish({"do": "stop"})
    project.cli("run", *mode)
    assert len(project.events("created")) == len(project.events("finished")) == 1
