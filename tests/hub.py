"""A local stand-in for the part of the Hugging Face Hub that an upload uses."""

import base64
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_onlyForTheStandIn"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)


@contextmanager
def local_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Request) as hub:
        hub.url, hub.repositories, hub.large_files = f"http://127.0.0.1:{hub.server_port}", {}, {}
        hub.weights_mode, hub.refuses_commits = "lfs", False
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        yield hub
        hub.shutdown()


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.removeprefix("/api/").removeprefix("models/").partition("?")[0]  # or datasets/NAME
        if (repository := self.server.repositories.get(name)) and (self.is_known() or not repository.private):
            return self.answer({"id": name, "private": repository.private})
        return self.answer({"error": "Repository not found"}, 404, code="RepoNotFound")

    def do_PUT(self):
        self.server.large_files[self.path.removeprefix("/lfs/")] = self.body()
        self.answer({})

    def do_POST(self):
        hub, body, parts = self.server, self.body(), self.path.split("/")
        if not self.is_known():
            return self.answer({"error": "Invalid credentials"}, 401)
        if self.path == "/api/validate-yaml":
            return self.answer({})
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if self.path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            uploads = [one | {"actions": {"upload": {"href": f"{hub.url}/lfs/{one['oid']}"}}} for one in objects]
            return self.answer({"transfer": "basic", "objects": uploads})
        if parts[5] == "preupload":
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: hub.weights_mode if name.endswith(".safetensors") else "regular" for name in names}
            return self.answer({"files": [{"path": n, "uploadMode": modes[n], "shouldIgnore": False} for n in names]})
        return self.commit("/".join(parts[3:5]), body)

    def create(self, asked):
        if (name := f"{asked['organization']}/{asked['name']}") in self.server.repositories:
            return self.answer({"error": "You already created this model repo"}, 409)
        self.server.repositories[name] = Repository(bool(asked.get("private")) or asked.get("visibility") == "private")
        return self.answer({"url": f"{self.server.url}/{name}"})

    def commit(self, name, body):
        if self.server.refuses_commits:
            return self.answer({"error": "Your storage is full"}, 403)
        files = self.server.repositories[name].files
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "lfsFile":
                files[line["value"]["path"]] = self.server.large_files[line["value"]["oid"]]
        return self.answer({"commitUrl": f"{self.server.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})

    def is_known(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, values, status=200, code=None):
        self.send_response(status)
        body = json.dumps(values).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "X-Error-Code": code}
        for name, value in headers.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
