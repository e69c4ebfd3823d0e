"""Tells a service which loaders belong to one process, and which processes to one job."""

import os
import secrets
import socket
from hashlib import blake2b
from urllib.parse import quote

PROCESS_HEADER, JOB_HEADER = "Batchwell-Process", "Batchwell-Job"
MAX_JOB_NAME = 64

_TOKEN = secrets.token_hex(6)  # a forked child inherits it, and has another process id


def job_headers() -> dict[str, str]:
    headers = {PROCESS_HEADER: f"{_TOKEN}-{os.getpid()}"}
    if job := os.environ.get("BATCHWELL_JOB", "").strip() or _launched_job():
        headers[JOB_HEADER] = quote(job[:MAX_JOB_NAME], errors="replace")
    return headers


def _launched_job() -> str:
    """Return a name that all ranks derive from the address at which torch's launchers have them meet."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if not (host and port):
        return ""
    if host in ("localhost", "::1") or host.startswith("127."):
        host = socket.gethostname()
    return "job " + blake2b(os.fsencode(f"{host}:{port}"), digest_size=3).hexdigest()
