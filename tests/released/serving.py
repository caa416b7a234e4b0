"""`optimum-tpu serve` as a user starts and calls it: a process, its variables, and HTTP on loopback."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import requests

HERE = Path(__file__).parent
CHECKPOINT = HERE / "checkpoint"
PATIENCE = 300  # seconds; only a failing test waits this long
# No flag is given, so that the server has to look for the variable of each.
VARIABLES = {
    "MODEL_ID": str(CHECKPOINT),
    "HOSTNAME": "127.0.0.1",
    "PORT": "0",
    "API_KEY": "dummy",
    "DTYPE": "float32",
    "NUM_SHARD": "1",
    "MAX_TOTAL_TOKENS": "512",
    "MAX_BATCH_SIZE": "4",
    "MAX_BATCH_PREFILL_TOKENS": "8",
    "MAX_CONCURRENT_REQUESTS": "9",
    "MAX_BEST_OF": "3",
    "SKIP_WARMUP": "1",
    "AIP_PREDICT_ROUTE": "/aip/predict",
    "AIP_HEALTH_ROUTE": "/aip/health",
}
# Runs the command, and logs each variable that it looks for.
_LOGGING_VARIABLES = """
import os, runpy
look_up = type(os.environ).__getitem__
def logged(environment, name):
    os.write(2, f"<variable {name}>\\n".encode())
    return look_up(environment, name)
type(os.environ).__getitem__ = logged
runpy.run_module("optimum_tpu", run_name="__main__")
"""


class Server:
    def __init__(self, url, log):
        self._url = url
        self._log = log

    def call(self, method, path, body=None, key=VARIABLES["API_KEY"]):
        with requests.Session() as session:
            session.trust_env = False
            headers = {"authorization": f"Bearer {key}"}
            return session.request(method, self._url + path, json=body, headers=headers, timeout=PATIENCE)

    def variables_looked_for(self):
        return set(re.findall(r"<variable (\w+)>", self._log.read_text()))


def documents_of(response):
    """Returns the JSON of each event of a stream, or of the one body of a plain reply."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    events = re.findall(r"^data: ?(.*)$", response.content.decode(), re.MULTILINE)
    return [json.loads(event) for event in events if event != "[DONE]"]


@contextmanager
def serving(folder, runtime):
    """Yields a server that is ready. Its log is kept in `folder`."""
    log = folder / "server.log"
    command = [sys.executable, "-P", "-c", _LOGGING_VARIABLES, "serve", "--runtime", runtime]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | VARIABLES)
    try:
        deadline = time.monotonic() + PATIENCE
        while not (ready := re.search(r"Ready at (http://[\d.:]+)", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.1)
        yield Server(ready[1], log)
    finally:
        process.kill()
        process.wait()
