"""Finding the app, what start-up says, and refusing to start."""

import json
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.brokers import program
from tests.brokers.redis import RedisServer

IDLE = ("--exit-when-idle", "100ms")
modes = pytest.mark.parametrize("mode", [("--processes", "3"), ("--in-process",)])


def refusal(project, *arguments, status=2):
    """The one message with which the run ends."""
    output = project.cli("run", *arguments, status=status).stderr
    said = [line for line in output.splitlines(keepends=True) if " INFO " not in line]
    assert said[0].startswith("error: ") and output.count("error: ") == 1, output
    return "".join(said)


@modes
@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("[queues.QUEUE]\nconcurency = 2", "did you mean 'concurrency'"),
        ('[[policies.default.rules]]\nraises = "ValuError"\noutcome = "discard"', "ValueError"),
    ],
)
def test_bad_settings_end_the_run_with_one_line(project, mode, toml, words):
    project.configure(toml)
    message = refusal(project, *mode)
    assert words in message and "workerkit.toml" in message and message.count("\n") == 1


@modes
def test_an_import_error_shows_only_the_user_s_frames(project, mode):
    project.write("shop.py", "connect('redis://:hunter2@db/0')")
    message = refusal(project, *mode)
    assert "NameError" in message and "hunter2" not in message
    assert message.count('File "') == 1 and 'shop.py", line 1' in message


@pytest.mark.parametrize(
    ("app", "words"),
    [
        ("shpo", "no module 'shpo'"),
        ("shpo.py", "no file"),
        ("shop:ap", "did you mean 'app'"),
        ("shop:record", "is a function, not an App"),
        ("json", "has no App"),
        ("redis://:hunter2@db", "got 'redis://:***@db'"),
    ],
)
def test_a_wrong_name_has_no_traceback(project, app, words):
    message = refusal(project, app)
    assert words in message and message.count("\n") == 1


def test_an_import_error_hides_the_password_of_the_settings(project):
    project.configure('password = "hunter2"')
    project.write("shop.py", "raise OSError('cannot log in with hunter2')")
    assert "cannot log in with ***" in refusal(project, "shop")


def test_a_missing_extra_is_named(project_on):
    project = project_on("redis://127.0.0.1:1")
    project.write(
        "bare.py", "import sys\nsys.modules.update(redis=None, hiredis=None)\nfrom shop import *"
    )
    message = refusal(project, "bare.py")
    assert "workerkit[redis]" in message and message.count("\n") == 1


@modes
def test_a_wrong_redis_password_ends_the_run(project_on, tmp_path, mode):
    with RedisServer(tmp_path / "redis", "--requirepass", "right") as server:
        message = refusal(project_on(server.url.replace("//", "//:hunter2@")), *mode)
    assert "password" in message.lower() and "hunter2" not in message and message.count("\n") == 1


def test_a_wrong_rabbitmq_password_ends_the_run(project_on, rabbitmq_url):
    node = urlsplit(rabbitmq_url).netloc.rpartition("@")[2]
    message = refusal(project_on(f"amqp://guest:hunter2@{node}"), "--processes", "2")
    assert "password" in message.lower() and "hunter2" not in message and message.count("\n") == 1


@modes
def test_a_failing_lifespan_ends_the_run_with_a_status_that_invites_a_restart(project, mode):
    project.write("broken.py", "from shop import *\napp.lifespan = lambda app: 1 / 0")
    assert "ZeroDivisionError" in refusal(project, "broken.py", *mode, status=1)


def test_a_process_that_dies_importing_ends_the_run(project):
    project.write("shop.py", "import os\nos._exit(3)")
    assert "exited with status 3 while importing" in refusal(project)


@modes
def test_a_health_port_in_use_ends_the_run(project, mode):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        project.configure(f'[worker]\nhealth = "127.0.0.1:{taken.getsockname()[1]}"')
        assert "worker.health: cannot listen" in refusal(project, *mode)


def test_memory_runs_in_one_process_only(project_on):
    project = project_on("memory://")
    project.cli("run", *IDLE)
    assert "lives in one process" in refusal(project, "--processes", "2")
    assert "lives in one process" in project.cli("send", "q", "1", status=2).stderr


def test_with_no_url_the_commands_share_a_file_and_say_so(project):
    (project.folder / "workerkit.toml").unlink()
    assert 'app = "shop.worker:app"' in refusal(project)
    assert "workerkit.db" in project.cli("send", project.queue, "{}").stderr
    assert "workerkit.db (the default" in project.cli("run", "shop.py", *IDLE).stderr
    assert len(project.events("finished")) == 1


def test_every_command_uses_the_app_s_own_url(project):
    project.write(
        "shop.py",
        "print('noise')\n"
        + (project.folder / "shop.py").read_text().replace("App(", "App(url='sqlite:///own.db', "),
    )
    project.cli("send", project.queue, "{}")
    assert project.json("status")[0]["ready"] == 1
    project.cli("run", *IDLE)
    assert len(project.events("finished")) == 1
    assert not (project.folder / "queues.db").exists()


def test_an_app_is_found_beside_its_settings_and_inside_a_package(project):
    (project.folder / "deploy/pkg").mkdir(parents=True)
    project.write("deploy/pkg/__init__.py", "name = 'inner'")
    project.write(
        "deploy/pkg/work.py",
        "import workerkit\nfrom . import name\nmine = workerkit.App()\n"
        "mine.handler(name)(lambda job: None)",
    )
    project.write("deploy/prod.toml", 'app = "pkg.work"')
    assert "queue inner" in project.cli("check", "--config", "deploy/prod.toml").stdout
    assert "queue inner" in project.cli("check", "deploy/pkg/work.py:mine").stdout


def test_the_summary_and_the_broker_s_warnings(project_on, tmp_path):
    with RedisServer(
        tmp_path / "redis", "--maxmemory-policy", "allkeys-lru", "--maxmemory", "1gb"
    ) as server:
        project = project_on(server.url)
        output = project.cli("run", "--processes", "2", *IDLE).stderr
    assert f"broker {server.url}" in output
    assert f"queue {project.queue}: handler handle, concurrency 16, policy default" in output
    assert "allkeys-lru" in output


def test_a_handler_s_records_name_their_message(project):
    project.publish({"do": "log", "text": "hello"})
    lines = project.cli("run", "--log-format", "json", *IDLE).stderr.splitlines()
    [record] = [record for record in map(json.loads, lines) if record["logger"] == "shop"]
    assert record["message"] == "hello" and record["tenant"] == "acme"
    assert (record["queue"], record["attempt"], len(record["message_id"])) == (project.queue, 1, 32)

    project.publish({"do": "log", "text": "hello"})
    assert f"shop: hello [queue={project.queue} message_id=" in project.cli("run", *IDLE).stderr
    assert project.cli("run", "--log-level", "WARNING", *IDLE).stderr == ""


def test_entries_from_redis_cli(project_on, redis_url):
    project = project_on(redis_url)
    xadd = [program("redis-cli"), "-u", redis_url, "-x", "XADD", project.queue, "*", "body"]
    for body in (b"\xff not JSON \x00", b'{"n": 7}'):
        subprocess.run(xadd, input=body, check=True, capture_output=True)
    project.cli("run", "--exit-when-idle", "500ms")
    assert [event["n"] for event in project.events("finished")] == [7]
    [letter] = project.json("dead", "list", project.queue)
    assert (letter["cause"], letter["body_base64"]) == ("undecodable", "/yBub3QgSlNPTiAA")


def test_help_and_check_load_no_more_than_they_need(project):
    for arguments in (["--help"], ["check"]):
        timings = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "workerkit", *arguments],
            cwd=project.folder,
            env=project.environment,
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        loaded = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
        assert "typer" in loaded
        assert not loaded & {"rich", "psutil", "watchfiles", "redis", "http.server"}
