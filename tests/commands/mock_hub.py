"""As much of the Hugging Face Hub's HTTP interface as an upload and a download use, on loopback."""

import base64
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
REPOSITORY = "ada/ppo-Ball"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        path, hub = urlsplit(self.path).path, self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{hub.server_port}/{REPOSITORY}"
        if self.headers.get("Authorization") != "Bearer made-up":
            self.reply({"error": "Invalid username or password."}, 401)
        elif path == "/api/repos/create":
            self.reply({"url": address})
        elif "/preupload/" in path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{"path": f["path"], **mode} for f in json.loads(body)["files"]]})
        elif "/commit/" in path:
            header, *files = (json.loads(line)["value"] for line in body.splitlines())
            hub.messages.append(header["summary"])
            hub.files |= {each["path"]: base64.b64decode(each["content"]) for each in files}
            self.reply({"commitUrl": f"{address}/commit/{COMMIT}", "commitOid": COMMIT})
        else:
            self.reply({})

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if REPOSITORY not in path:
            self.reply({"error": "Repository not found"}, 404, {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path:
            content = files[path.partition(f"/{COMMIT}/")[2]]
            self.reply(content, 200, {"X-Repo-Commit": COMMIT, "ETag": digest(content)})
        elif "/tree/" in path:
            self.reply(
                [
                    {"type": "file", "path": k, "size": len(v), "oid": digest(v)}
                    for k, v in files.items()
                ]
            )
        else:
            siblings = [{"rfilename": name} for name in files]
            self.reply({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *words):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def mock_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.messages = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
