"""A web server on loopback, which also answers as the Hugging Face Hub does for the repository `org/model`."""

import contextlib
import dataclasses
import http.server
import json
import re
import threading
import urllib.parse

COMMIT = "c0" * 20


@dataclasses.dataclass
class Seen:
    path: str
    headers: dict
    sent_bytes: int = 0


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url, self.seen = folder, f"http://127.0.0.1:{self.server_port}", []
        self.has_ranges, self.redirect_to, self.statuses, self.cuts = True, None, [], 0

    def handle_error(self, request, address):
        """A client may hang up at any time."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.server.cuts and len(body) > 100_000:
            self.server.cuts, self.close_connection, body = self.server.cuts - 1, True, body[:1000]
        self._seen.sent_bytes = len(body)
        self.wfile.write(body)

    def do_GET(self):
        server, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        self._seen = Seen(self.path, {key.lower(): value for key, value in self.headers.items()})
        server.seen.append(self._seen)
        if server.statuses:
            return self._send(server.statuses.pop())
        if re.fullmatch(r"/api/models/org/model(/revision/(main|v1|refs/pr/1))?", path):
            files = [
                {"rfilename": str(each.relative_to(server.folder))}
                for each in server.folder.rglob("*")
                if each.is_file()
            ]
            return self._send(200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": files}).encode())
        if server.redirect_to:
            return self._send(302, Location=f"{server.redirect_to}{path}?signature=signed")
        file = server.folder / path.removeprefix(f"/org/model/resolve/{COMMIT}").lstrip("/")
        if not file.is_file():
            return self._send(404)
        data, wanted = file.read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        tag = f'"{file.stat().st_mtime_ns}"'
        if not (wanted and server.has_ranges):
            return self._send(200, data, ETag=tag)
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= len(data):
            return self._send(416)
        return self._send(206, data[start:stop], ETag=tag, Content_Range=f"bytes {start}-{stop - 1}/{len(data)}")


@contextlib.contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
