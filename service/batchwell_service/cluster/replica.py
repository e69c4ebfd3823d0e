"""The Ray actor for one replica. It runs a whole service as a child process, which ends when the actor does."""

import json
import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import ray

from batchwell._local.child_service import Service
from batchwell.errors import Error
from batchwell_service.cluster.shipment import Shipment

_BEFORE_ANOTHER_TRY = 15.0
_STAGED = "staged.json"


class Replica:
    """The actor exits when its service ends or cannot start. Ray then restarts the actor wherever there is room."""

    def __init__(self, shipment: Shipment) -> None:
        address, id = ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id()
        self._state: dict[str, Any] = {
            "node": f"{socket.gethostname()} ({address}, {id[:8]})",
            "url": None,
            "problem": None,
            "version": shipment.version,
        }
        self._address = address
        self._service: Service | None = None
        self._folder = Path(tempfile.mkdtemp(prefix="batchwell-replica-"))
        self._is_stopping = False
        threading.Thread(target=self._run, args=(shipment, address), daemon=True).start()

    def state(self) -> dict[str, Any]:
        return self._state

    def stage(self, shipment: Shipment) -> None:
        """Make this the config that the service reads at its next reload."""
        request = shipment._replace(tls={}).unpack(Path(tempfile.mkdtemp(dir=self._folder)), self._address)
        draft = self._folder / "draft"
        draft.write_text(json.dumps({key: request[key] for key in ("config", "root", "lock")}))
        draft.replace(self._folder / _STAGED)

    def reloaded(self, version: int) -> None:
        self._state = self._state | {"version": version}

    def stop(self) -> None:
        self._is_stopping = True
        if self._service:
            self._service.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _run(self, shipment: Shipment, address: str) -> None:
        try:
            try:
                self._service = Service(shipment.unpack(self._folder, address) | {"staged": self._folder / _STAGED})
            finally:
                (self._folder / "tls_key").unlink(missing_ok=True)
                (self._folder / "tls_cert").unlink(missing_ok=True)
            self._state = self._state | {"url": self._service.url, "pid": self._service.pid}
            self._service.wait()
        except (Error, OSError) as error:
            self._state = self._state | {"problem": str(error).replace(f"{self._folder}/mirror", "")}
            time.sleep(_BEFORE_ANOTHER_TRY)
        finally:
            if not self._is_stopping:
                shutil.rmtree(self._folder, ignore_errors=True)
                os._exit(1)
