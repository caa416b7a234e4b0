"""A small stand-in for the Hub, whose branches can move and whose requests can fail."""

import hashlib
import json
from collections import namedtuple
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

REFUSALS = {"test/no-token": (401, "GatedRepo"), "test/no-licence": (403, "GatedRepo")}
# `name` is a file's path, or "api" for a model's description and its list of files.
Request = namedtuple("Request", "method model_id revision name")


class FakeHub:
    def __init__(self):
        self.commits = {}  # the files of each
        self.branches = {}  # the commit of each model's `main`
        self.requests = []
        self.downloads = []
        self.is_mirror = False  # whose errors have a status and none of the Hub's headers
        self.intercept = lambda request: None  # returns a status to fail with, or "drop" to close the connection

    def publish(self, model_id, folder):
        """Commits the folder's files to `main`, and returns the commit."""
        commit = f"{len(self.commits) + 1:040x}"
        files = [path for path in folder.rglob("*") if path.is_file()]
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in files}
        self.branches[model_id] = commit
        return commit

    def fail(self, status, name=None, method=None):
        """From now on fails all requests, or those with this name and method."""

        def intercept(request):
            return status if name in (None, request.name) and method in (None, request.method) else None

        self.intercept = intercept

    def answer(self, method, path):
        """Returns the status, the headers and the body."""
        owner, model, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        route, revision, inside = (*map(unquote, rest), "", "", "")[:3]
        request = Request(method, f"{owner}/{model}", revision or "main", inside if route == "resolve" else "api")
        self.requests.append(request)
        if status := self.intercept(request):
            return status, {}, b""
        if request.model_id not in self.branches:
            status, code = REFUSALS.get(request.model_id, (404, "RepoNotFound"))
            return status, {"X-Error-Code": code}, b""
        commit = self.branches[request.model_id] if request.revision == "main" else request.revision
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""

        files = self.commits[commit]
        listed = [name for name in files if name.startswith(inside)]
        if route == "resolve" and inside in files:
            if method == "GET":
                self.downloads.append(inside)
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[inside]).hexdigest()}, files[inside]
        if route == "resolve" or not listed:
            return 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}, b""
        if route == "tree":
            body = [
                {"type": "file", "path": name, "size": len(files[name]), "oid": hashlib.sha1(files[name]).hexdigest()}
                for name in listed
            ]
        else:
            body = {"id": request.model_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return 200, {}, json.dumps(body).encode()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.hub.answer(self.command, urlsplit(self.path).path)
        if status == "drop":
            return
        if self.server.hub.is_mirror and status != 200:
            headers = {}
        self.send_response(status)
        for name, value in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
