"""TensorBoard's event files, written with its own classes and without TensorFlow."""

import importlib
import os
import socket
import time
from pathlib import Path
from typing import Any

from batchwell.errors import ConfigError


class Events:
    @staticmethod
    def require() -> tuple[Any, Any]:
        try:
            event = importlib.import_module("tensorboard.compat.proto.event_pb2").Event
            return event, importlib.import_module("tensorboard.summary.writer.record_writer")
        except ImportError:
            raise ConfigError("logdir needs the extra batchwell[tensorboard]: pip install tensorboard") from None

    def __init__(self, folder: Path) -> None:
        self._Event, records = self.require()
        folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._file = records.RecordWriter(open(folder / name, "ab"))  # noqa: SIM115 (closed with the writer)
        self._write(file_version="brain.Event:2")

    def scalars(self, values: dict[str, float], step: int) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": v} for tag, v in values.items()]})

    def image(self, tag: str, png: bytes, size: tuple[int, int], step: int) -> None:
        image = {"width": size[0], "height": size[1], "colorspace": 3, "encoded_image_string": png}
        self._write(step=step, summary={"value": [{"tag": tag, "image": image}]})

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        self._file.write(self._Event(wall_time=time.time(), **fields).SerializeToString())
        self._file.flush()
