"""What each package imports, in a fresh interpreter."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import batchwell


def test_the_public_names():
    loaders = {"Loader", "AsyncLoader", "Info", "serve", "local", "Service", "Graph", "AsyncGraph", "Reporter"}
    loaders |= {"flatten_packed", "sample_info"}
    errors = {"Error", "ConfigError", "RequestError", "StreamChanged", "SampleError", "Unavailable"}
    assert set(batchwell.__all__) == loaders | errors | {"NodeError", "ServiceError", "NoAddress", "ProtocolError"}
    assert all(issubclass(getattr(batchwell, name), batchwell.Error) for name in set(batchwell.__all__) - loaders)


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        (
            "batchwell.graph, batchwell._local.local_loader, batchwell.report",
            "batchwell_service batchwell_workers aiohttp uvloop PIL msgspec psutil cloudpickle rich torch",
        ),
        ("batchwell_workers.main", "batchwell_service aiohttp uvloop asyncio ssl http.client"),
        ("batchwell_service.http.server, batchwell_service.app", "PIL simplejpeg batchwell_workers.usercode"),
    ],
)
def test_imports_run_one_way(module, absent):
    script = f"import sys, {module}; print(*set({absent.split()}) & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_the_client_imports_without_the_modules_that_windows_lacks():
    script = "import sys; sys.modules.update(fcntl=None, resource=None, uvloop=None, termios=None)"
    script += "; from batchwell import *"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_no_module_imports_another_that_imports_it():
    root, graph = Path(__file__).parents[2], {}
    for file in (file for folder in ("client", "workers", "service") for file in (root / folder).rglob("*.py")):
        name = ".".join(file.relative_to(root).with_suffix("").parts[1:])
        imports = [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        graph[name] = {
            each for node in imports for alias in node.names for each in (node.module, f"{node.module}.{alias.name}")
        }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > 300
