"""Calls the `worker_init_fn` that `local()` was given."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchwell_workers.usercode.calling import construct
from batchwell_workers.usercode.library import Library


class WorkerLibrary(Library):
    """The user's code in the worker `number` of `workers`, which is initialised before any of its objects is used."""

    def __init__(self, root: Path, pickled_descriptor: int | None, number: int, workers: int) -> None:
        super().__init__(root, pickled_descriptor)
        self._number, self._workers, self._is_initialised = number, workers, False

    def unpickle_objects(self) -> dict[str, Any]:
        objects = super().unpickle_objects()
        if "worker_init_fn" in objects and not self._is_initialised:
            construct("worker_init_fn", lambda: self._initialise(objects))
            self._is_initialised = True
        return objects

    def _initialise(self, objects: dict[str, Any]) -> None:
        with self._worker_info(objects["dataset"]) if "torch" in sys.modules else contextlib.nullcontext():
            objects["worker_init_fn"](self._number)

    @contextlib.contextmanager
    def _worker_info(self, dataset: Any) -> Iterator[None]:
        """Make torch's `get_worker_info()` work, through which such a function finds its data set."""
        module: Any = importlib.import_module("torch.utils.data._utils.worker")
        seed = sys.modules["torch"].initial_seed()
        module._worker_info = module.WorkerInfo(id=self._number, num_workers=self._workers, seed=seed, dataset=dataset)
        try:
            yield
        finally:
            module._worker_info = None  # samples must not depend on the worker
