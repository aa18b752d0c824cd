"""A server on loopback that hands one page its jobs, and only the files that those name."""

import mimetypes
import queue
import secrets
import shutil
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

_POLL_SECONDS = 2
_TYPES = {".mjs": "text/javascript", ".js": "text/javascript", ".wasm": "application/wasm"}
_PAGE = Path(__file__).parent


class Server(ThreadingHTTPServer):
    """Its paths begin with a secret, so that no other page in the user's browser can use it."""

    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.prefix = f"/{secrets.token_urlsafe(12)}/"
        self.files: dict[str, Path | bytes] = {"": _PAGE / "page.html"}
        self.files |= {name: _PAGE / name for name in ("page.js", "worker.js", "frames.js")}
        self.jobs: queue.Queue[bytes] = queue.Queue()
        self.replies: queue.Queue[bytes] = queue.Queue()
        self.heard: float | None = None
        """When the page last made a request. It keeps asking for jobs while it works on one."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    @property
    def address(self) -> str:
        return f"http://127.0.0.1:{self.server_port}{self.prefix}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A page that closes in mid-request is noticed by its silence."""

    def server_close(self) -> None:
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        name = self._name()
        if name == "job":
            try:
                self._send(self.server.jobs.get(timeout=_POLL_SECONDS))
            except queue.Empty:
                self._send(b"")
        elif name in self.server.files:
            self._send(self.server.files[name])
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        if self._name() != "reply":
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        self.server.replies.put(self.rfile.read(int(self.headers["Content-Length"])))
        self._send(b"")

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _name(self) -> str | None:
        if not self.path.startswith(self.server.prefix):
            return None
        self.server.heard = time.monotonic()
        return self.path.removeprefix(self.server.prefix)

    def _send(self, content: Path | bytes) -> None:
        kind, length = None, len(content) if isinstance(content, bytes) else content.stat().st_size
        if isinstance(content, Path):
            kind = _TYPES.get(content.suffix) or mimetypes.guess_type(content)[0]
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind or "application/octet-stream")
        self.send_header("Content-Length", str(length))
        self.send_header("Cache-Control", "max-age=3600" if "/dist/" in self.path else "no-store")
        # An isolated page gets a finer clock, and threads.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.end_headers()
        if isinstance(content, bytes):
            self.wfile.write(content)
        else:
            with content.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)
