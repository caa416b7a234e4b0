"""An S3 emulator on loopback, which can fail and keeps a log of what it sent."""

import logging
import os
import threading
import uuid
from contextlib import contextmanager

import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from s3fs import S3FileSystem
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

UNAVAILABLE = "<Error><Code>ServiceUnavailable</Code><Message>Come back later</Message></Error>"


class Store:
    def __init__(self):
        self._application = create_backend_app("s3")
        self.reset()

    def reset(self):
        self.sent = []  # the path and the number of bytes of each download
        self.refuses = lambda request: False
        self.loses_reply = lambda request: False
        self.ignores_conditions = False

    def __call__(self, environ, start_response):
        request = Request(environ)
        if self.ignores_conditions:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        if self.refuses(request):
            request.get_data()
            return Response(UNAVAILABLE, 503)(environ, start_response)
        response = Response.from_app(self._application, environ, buffered=True)
        if request.method == "GET":
            self.sent.append((request.path, len(response.get_data())))
        return (Response(UNAVAILABLE, 503) if self.loses_reply(request) else response)(environ, start_response)

    def bytes_sent(self, ending):
        return sum(size for path, size in self.sent if path.endswith(ending))

    def new_bucket(self):
        name = f"s3://{uuid.uuid4().hex}"
        S3FileSystem().mkdir(name)
        return name


@contextmanager
def running_store():
    """Gives the driver, here and in child processes, this address and dummy credentials, so it asks nothing else."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    server = make_server("127.0.0.1", 0, store)  # one request at a time, so that a conditional write is one step
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "3",
        "no_proxy": "127.0.0.1",
    }
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
                patch.delenv(name)
            for name, value in variables.items():
                patch.setenv(name, value)
            S3FileSystem.clear_instance_cache()
            yield store
    finally:
        S3FileSystem.clear_instance_cache()
        server.shutdown()
        thread.join()
