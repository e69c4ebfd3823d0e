import shutil
import subprocess

import pytest

from support.service import eventually, free_port, is_listening


@pytest.fixture
def start_nginx(tmp_path):
    """Starts nginx on loopback with these lines in its server block, and gives its URL."""
    started = []

    def start(lines):
        port = free_port()
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (tmp_path / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {}\n"
            f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port};\n{lines} }} }}"
        )
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        started.append(subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]))
        eventually(lambda: is_listening(port))
        return f"http://127.0.0.1:{port}"

    yield start
    for process in started:
        process.kill()
        process.wait()
