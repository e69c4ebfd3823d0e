"""A web server for a folder, which logs its requests and can be told to misbehave."""

import contextlib
import http.server
import threading
from pathlib import Path
from urllib.parse import quote, unquote


class Files(http.server.BaseHTTPRequestHandler):
    """Serves ranges with an ETag, and index pages with `./name` links, as Caddy does."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *args):
        pass

    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        if answer := self.server.intercept(self):
            self.answer(*answer)
        else:
            self.serve()

    do_HEAD = do_GET

    def serve(self):
        self.send_path(Path(self.server.root, unquote(self.path.partition("?")[0]).lstrip("/")))

    def send_path(self, path):
        if path.is_dir():
            names = [each.name + "/" * each.is_dir() for each in path.iterdir()]
            links = "".join(f'<a href="./{quote(name)}">x</a>' for name in names)
            return self.answer(200, {}, f'<html><a href="..">up</a><a href="?sort=name">x</a>{links}</html>'.encode())
        if not path.exists():
            return self.answer(404)
        data, headers = path.read_bytes(), {"ETag": f'"{path.stat().st_mtime_ns}"'}
        if "Range" not in self.headers:
            return self.answer(200, headers, data)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        return self.answer(
            206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        )

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client may leave without reading."""


@contextlib.contextmanager
def web_server(root, handler=Files, tls=None):
    """Its `intercept` is given each request, and may return the arguments of another `answer`."""
    with _Server(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, True, False) if tls else server.socket
        server.root, server.requests, server.intercept = root, [], lambda request: None
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
