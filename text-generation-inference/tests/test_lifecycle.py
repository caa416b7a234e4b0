"""The server process from its start to its exit."""

import json
import signal
import socket

import psutil
import pytest

from tests.server.harness import PATIENCE, Client, Process, parse_events, wait_for

pytestmark = pytest.mark.long

# The command as it is, except that every step waits while a file exists.
HOLDABLE = """
import os, sys, time
from optimum_tpu.cli import main
from optimum_tpu.executor.executor import DeviceExecutor

def forward(*arguments, original=DeviceExecutor.forward):
    while os.path.exists(os.environ["HOLD"]):
        time.sleep(0.01)
    original(*arguments)

DeviceExecutor.forward = forward
sys.exit(main())
"""


@pytest.fixture
def hold(tmp_path):
    return tmp_path / "hold"


@pytest.fixture(params=["0", "2"], ids=["one process", "two front ends"])
def front_ends(request):
    return request.param


@pytest.fixture
def start(tmp_path, hold, chat_checkpoint, runtime, front_ends):
    def start(*flags, model_id=chat_checkpoint):
        flags = (*flags, "--http-processes", front_ends)
        return Process(tmp_path / "log", model_id, runtime, *flags, command=("-c", HOLDABLE), HOLD=str(hold))

    return start


def refuses_connections(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0


def test_it_answers_503_while_it_warms_up_and_drains_on_sigterm(start, hold):
    hold.touch()
    with start("--json-output") as process:
        client = Client(process.url_after("Listening on"))
        process_log = wait_for(lambda: "Compiled" in process.log and process.log)
        assert client.get("/health").status_code == 503 and "Ready" not in process_log
        hold.unlink()
        process.url_after("Ready at")
        body = {"inputs": "Hi", "parameters": {"max_new_tokens": 30}}
        expected = client.json("/generate", **body)["generated_text"]

        hold.touch()
        with client.send("/generate_stream", **body) as connection:
            stream = connection.getresponse()
            process.popen.send_signal(signal.SIGTERM)
            wait_for(lambda: refuses_connections(client.url))
            hold.unlink()
            assert parse_events(stream.read().decode())[-1]["generated_text"] == expected
        assert process.popen.wait(PATIENCE) == 0
        assert all(json.loads(line)["message"] for line in process.log.splitlines())


def test_a_step_that_never_returns_does_not_keep_it_from_exiting(start, hold):
    hold.touch()
    with start("--skip-warmup", "--graceful-termination-timeout", "1") as process:
        with Client(process.url_after("Ready at")).send("/generate_stream", inputs="Hi") as connection:
            connection.getresponse()
            process.popen.send_signal(signal.SIGTERM)
            assert process.popen.wait(PATIENCE) == 0
        assert "Compiled" not in process.log


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE  # an orphan may never be reaped in a container
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize("front_ends", ["2"])
def test_when_the_engines_process_is_killed_requests_fail_in_their_protocol_and_no_process_stays(start, hold):
    hold.touch()
    with start("--skip-warmup") as process:
        client, children = Client(process.url_after("Ready at")), psutil.Process(process.popen.pid).children()
        with client.send("/v1/completions", prompt="Hi") as whole, client.send("/generate_stream", inputs="Hi") as sse:
            wait_for(lambda: client.metrics()["tgi_batch_current_size"] + client.metrics()["tgi_queue_size"] == 2)
            process.popen.kill()
            reply, (event,) = whole.getresponse(), parse_events(sse.getresponse().read().decode())
            assert reply.status == 424 and "process has ended" in json.load(reply)["error"]["message"]
            assert event["error_type"] == "generation" and "process has ended" in event["error"]
        assert len(children) == 2 and process.popen.wait(PATIENCE) != 0
        wait_for(lambda: have_ended(children))


@pytest.mark.parametrize("front_ends", ["2"])
@pytest.mark.parametrize(("victim", "moment"), [(0, "Ready at"), (1, "Ready at"), (0, "Listening on")])
def test_when_a_front_end_is_killed_the_server_fails_and_no_process_stays(start, victim, moment):
    with start("--skip-warmup") as process:
        process.url_after(moment)
        children = psutil.Process(process.popen.pid).children()
        children[victim].kill()
        assert process.popen.wait(PATIENCE) == 1 and have_ended(children)
        assert f"Front end {children[victim].pid} ended" in process.log and "Traceback" not in process.log


def test_a_model_that_cannot_load_ends_it_with_one_line(start, tmp_path):
    with start(model_id=tmp_path) as process:
        assert process.popen.wait(PATIENCE) == 1
        assert process.log.splitlines()[-1].startswith("error: ") and "Traceback" not in process.log
