"""Replacing processes, health, and knowing when all of them are idle."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.brokers import free_port, wait_until
from tests.brokers.redis import RedisServer
from tests.cli.conftest import is_gone, posix_only, probe

pytestmark = posix_only
SHORT_LEASE = "[queues.QUEUE]\nvisibility = 1\n"


def test_a_killed_child_is_replaced_while_the_other_goes_on(any_project):
    run = any_project.start("run", "--processes", "2")
    victim, survivor = (event["pid"] for event in any_project.wait_for("created", 2))
    os.kill(victim, signal.SIGKILL)
    any_project.wait_for("created", 3)
    assert f"process {victim} was killed by SIGKILL" in run.output
    assert not is_gone(survivor)
    run.stop()


def test_an_idle_exit_waits_for_a_crashed_process_s_messages(any_project):
    any_project.configure(SHORT_LEASE)
    any_project.publish({"do": "die"})
    any_project.cli("run", "--exit-when-idle", "200ms")
    assert [event["attempt"] for event in any_project.events("finished")] == [1]


def test_replacements_back_off(project):
    project.write("dying.py", "from shop import *\napp.lifespan = lambda app: os._exit(7)")
    run = project.start("run", "dying.py")
    for pause in ("100ms", "200ms", "400ms"):
        run.wait_for(f"exited with status 7, and is replaced in {pause}")
    run.stop()


@pytest.mark.parametrize("how", ["block", "hold the GIL"])
def test_a_stuck_loop_fails_livez_and_is_replaced(project, how):
    port = free_port()
    project.configure(f'[worker]\nstuck_timeout = 3\nhealth = "127.0.0.1:{port}"\n{SHORT_LEASE}')
    project.publish({"do": how})
    run = project.start("run")
    [stuck] = project.wait_for("started")
    wait_until(lambda: probe(port, "/livez") == 503, "/livez to fail")
    [finished] = project.wait_for("finished")
    assert finished["pid"] != stuck["pid"] and is_gone(stuck["pid"])
    assert "stuck for 3s" in run.output
    assert how != "block" or "time.sleep(" in run.output
    wait_until(lambda: probe(port, "/livez") == 200, "/livez to recover")
    run.stop()


def test_a_loop_that_is_blocked_for_a_while_is_left_alone(project):
    project.configure(SHORT_LEASE)
    project.publish({"do": "block", "seconds": 2})
    project.cli("run", "--exit-when-idle", "100ms")
    assert len(project.events("created")) == len(project.events("finished")) == 1


def test_a_thread_that_will_not_stop_has_its_process_replaced(project):
    project.write(
        "threaded.py",
        "import time, shop, workerkit\n"
        "app = workerkit.App()\n"
        "app.on_create(shop.created)\n"
        "app.handler(shop.QUEUE, timeout=0.1)(lambda job: time.sleep(600))",
    )
    project.configure("[worker]\nshutdown_timeout = 0.1\n[policies.default]\nmax_attempts = 1")
    project.publish({})
    project.cli("run", "threaded.py", "--exit-when-idle", "100ms")
    assert len(project.events("created")) == 2
    assert project.json("status", project.queue)[0]["dead"] == 1


@pytest.mark.parametrize("mode", [("--processes", "2"), ("--in-process",)])
def test_readyz_follows_the_broker_down_and_up(project_on, tmp_path, mode):
    server, port = RedisServer(tmp_path / "redis"), free_port()
    project = project_on(server.url)
    project.configure(f'[worker]\nhealth = "127.0.0.1:{port}"')
    run = project.start("run", *mode)
    wait_until(lambda: probe(port, "/readyz") == 503, "the health server")
    for _ in range(2):
        with server:
            wait_until(lambda: probe(port, "/readyz") == 200, "/readyz to pass")
        wait_until(lambda: probe(port, "/readyz") == 503, "/readyz to fail")
        assert probe(port, "/livez") == 200
    assert probe(port, "/") == 404
    run.stop()


def test_children_drain_and_exit_when_the_supervisor_is_killed(any_project):
    run = any_project.start("run", "--processes", "2")
    any_project.wait_for("created", 2)
    any_project.publish({"do": "wait"})
    any_project.wait_for("started")
    family = [child.pid for child in psutil.Process(run.process.pid).children(recursive=True)]
    run.signal(signal.SIGKILL)
    run.wait_for("the supervisor is gone", 2)
    any_project.write("go", "")
    wait_until(lambda: all(map(is_gone, family)), "the orphans to exit")
    assert len(any_project.events("finished")) == 1
    assert len(any_project.events("left")) == 2


def test_max_messages_replaces_a_process_gracefully(project):
    project.configure("[worker]\nmax_messages = 5\n[queues.QUEUE]\nconcurrency = 1")
    project.publish(*({"n": n, "sleep": 0.05} for n in range(15)))
    assert "worker.max_messages" in project.cli("run", "--exit-when-idle", "300ms").stderr
    started = project.events("started")
    assert sorted(event["n"] for event in started) == list(range(15))
    assert len({event["pid"] for event in started}) > 1
    assert len(project.events("left")) == len(project.events("created"))


def test_max_memory_replaces_a_process_gracefully(project):
    project.configure('[worker]\nmax_memory = "250MiB"')
    project.publish({"do": "grow"})
    run = project.start("run")
    project.wait_for("created", 2)
    project.wait_for("left")
    assert "worker.max_memory" in run.output
    run.stop()
    assert len(project.events("started")) == 1


def test_one_busy_process_keeps_the_run_going_and_a_delayed_message_does_not(any_project):
    any_project.publish({"n": 0, "sleep": 1.5})
    any_project.publish({"n": 1}, delay="1h")
    any_project.configure("[worker]\nshutdown_timeout = 0\nprocesses = 2")
    any_project.cli("run", "--exit-when-idle", "500ms")
    assert [event["n"] for event in any_project.events("finished")] == [0]


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(project):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("NOT TESTED: needs PID namespaces")
    project.write("orphans.py", "from shop import *\nos.system('sleep 600 &')")
    run = project.start("run", "orphans.py", wrapper=unshare)
    project.wait_for("created")
    [supervisor] = psutil.Process(run.process.pid).children()
    [orphan] = [child for child in supervisor.children() if child.name() == "sleep"]
    orphan.kill()
    wait_until(lambda: not psutil.pid_exists(orphan.pid), "the zombie to be reaped")
    supervisor.terminate()
    run.exits()


FORKING = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from shop import QUEUE, App, record

app, fork = App(), multiprocessing.get_context("fork")

@app.handler(QUEUE)
def handle(job):
    process = fork.Process(target=int)
    process.start()
    process.join()
    with ProcessPoolExecutor(1, fork) as pool:
        record("forked", status=process.exitcode, result=pool.submit(abs, -7).result())
"""


def test_a_handler_can_fork_after_the_loop_has_looked_up_a_host(project_on, redis_url):
    project = project_on(redis_url.replace("127.0.0.1", "localhost"))
    project.write("forking.py", FORKING)
    project.publish({})
    run = project.start("run", "forking.py")
    [event] = project.wait_for("forked")
    run.stop()
    assert (event["status"], event["result"]) == (0, 7)
