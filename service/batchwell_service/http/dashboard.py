"""The dashboard's static files. They hold no data, so they need no token."""

import functools
from importlib import resources

from aiohttp import web

import batchwell

STATIC = "/static/"

_KINDS = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data: blob:; media-src blob:; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


@functools.cache
def _files() -> dict[str, bytes]:
    folder = resources.files("batchwell_service") / "dashboard"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _KINDS}


def _file(name: str) -> web.Response:
    if name not in _files():
        raise web.HTTPNotFound
    kind = _KINDS[name.rpartition(".")[2]]
    return web.Response(body=_files()[name], content_type=kind, charset="utf-8", headers=_HEADERS)


async def index(request: web.Request) -> web.Response:
    """Return the dashboard to a browser, and the service's name and version to other clients."""
    if "text/html" in request.headers.get("Accept", ""):
        return _file("index.html")
    routes = ["v1/streams", "metrics", "healthz", "readyz", "v1/status", "v1/graphs", "v1/runs"]
    return web.json_response(
        {"service": "batchwell", "version": batchwell.__version__, "routes": routes}, headers=_HEADERS
    )


async def static(request: web.Request) -> web.Response:
    return _file(request.match_info["file"])
