"""`local(keep_types=True)`: a batch is pickled in the worker, and arrives as the objects that it was.

The worker's `collate` is wrapped, so that it returns ordinary fields: the pickle, its signature, and each tensor and
array by itself. Those are not copied into the pickle, and the service knows nothing of any of this.

Unpickling runs code, so the trainer first checks the signature. Its key goes to the workers in an inherited file and
never over a socket, so a process that takes over the port, and thus learns the token, still cannot sign.
"""

import hmac
import importlib
import io
import pickle
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from batchwell._loader.presenter import IDS, VALID, Presenter
from batchwell._local import pickled_objects
from batchwell._wire.batch import Batch, Stage
from batchwell._wire.frame import DTYPE_NAMES, Array
from batchwell._wire.leaves import is_instance, to_array
from batchwell.errors import ConfigError, ProtocolError

_PICKLE, _SIGNATURE, _ARRAY, _TENSOR = "pickle", "signature", "array ", "tensor "
COPY_CANNOT_READ = (
    "this loader is a pickled copy, and keep_types=True takes objects only from a process's own service. "
    "Call local() in each process instead."
)


class PicklingCollate:
    """A collate function that pickles and signs the result of another.

    `classes` are those that the workers get by value, such as the script's own. A batch names them by their place in
    that list, so that its objects are instances of the script's classes and not of copies.
    """

    def __init__(self, collate: Callable[..., Any]) -> None:
        self.__wrapped__ = collate  # under this name, its signature shows whether it takes `rng`
        self.key = secrets.token_bytes(32)
        self.classes: list[type] = []

    def note_classes(self, objects: Mapping[str, Any]) -> None:
        """Add the classes that `objects` use. Call this before they are sent."""
        self.classes += [each for each in pickled_objects.classes_by_value(objects) if each not in self.classes]

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array] | None:
        import cloudpickle

        if (batch := self.__wrapped__(*args, **kwargs)) is None:
            return None  # the worker has a message for that
        fields: dict[str, Array] = {}
        references: dict[int, tuple[Any, Any]] = {}  # by id. Each holds its object, so that no other gets that id
        file, reference = io.BytesIO(), self._reference

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> Any:
                if id(value) not in references and (found := reference(value, fields)) is not None:
                    references[id(value)] = found, value
                return references[id(value)][0] if id(value) in references else None

        Pickler(file, protocol=5).dump(batch)
        signature = hmac.digest(self.key, data := file.getvalue(), "sha256")
        return fields | {_PICKLE: np.frombuffer(data, np.uint8), _SIGNATURE: np.frombuffer(signature, np.uint8)}

    def _reference(self, value: Any, fields: dict[str, Array]) -> Any:
        """Return what stands for a value in the pickle, or None if it is pickled itself. May add it to `fields`."""
        if isinstance(value, type):
            return ("class", self.classes.index(value)) if value in self.classes else None
        if type(value) is np.ndarray and value.dtype in DTYPE_NAMES:
            fields[name := f"{_ARRAY}{len(fields)}"] = value
            return "array", name
        if not is_instance(value, "torch", "Tensor"):
            return None
        name = f"{_TENSOR}{len(fields)}"
        try:
            fields[name] = to_array(value, name)
        except (TypeError, ValueError, RuntimeError):  # NumPy has no such dtype or layout
            return None
        return "tensor", name, type(value), vars(value), value.requires_grad


class UnpicklingPresenter(Presenter):
    """Presents the batches of a PicklingCollate. `device` and `pin_memory` apply to their tensors."""

    _collate: PicklingCollate | None = None  # None in a pickled copy, so that the key stays in this process

    def __init__(self, plain: Presenter, collate: PicklingCollate) -> None:
        vars(self).update(vars(plain))
        self._collate = collate

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_collate"}

    def stage(self) -> Stage:
        if self._collate is None:
            raise ConfigError(COPY_CANNOT_READ)
        return super().stage()

    def _convert_array(self, name: Any, array: Array, convert: Callable[[Array], Any]) -> Any:
        if name in (IDS, VALID):
            return convert(array)
        if not name.startswith(_TENSOR):
            return array
        return (
            convert(array) if self._tensors else importlib.import_module("batchwell._loader.tensors").to_tensor(array)
        )

    def _build(self, batch: Batch) -> Any:
        assert self._collate
        fields = batch.fields
        data, signature = (
            field.tobytes() if isinstance(field := fields.get(name), np.ndarray) else b""
            for name in (_PICKLE, _SIGNATURE)
        )
        if not hmac.compare_digest(signature, hmac.digest(self._collate.key, data, "sha256")):
            raise ProtocolError(
                "a batch does not have the signature of this loader's own workers, so it was not unpickled. Has "
                "another process taken the port of its service?"
            )
        tree = _Unpickler(data, fields, self._collate.classes).load()
        return _with_info(tree, fields) if self._with_info else tree


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, fields: dict[Any, Any], classes: list[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._fields, self._classes = fields, classes

    def persistent_load(self, reference: Any) -> Any:
        kind, name, *details = reference
        if kind == "class":
            return self._classes[name]
        if kind == "tensor":
            cls, attributes, requires_grad = details
            if type(self._fields[name]) is not cls:
                self._fields[name] = self._fields[name].as_subclass(cls)
            vars(self._fields[name]).update(attributes)
            if requires_grad:
                self._fields[name].requires_grad_()
        return self._fields[name]


def _with_info(tree: Any, fields: dict[Any, Any]) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)([*tree, fields[IDS], fields[VALID]])
    if isinstance(tree, dict) and not {"ids", "valid"} & tree.keys():
        tree.update(ids=fields[IDS], valid=fields[VALID])
        return tree
    raise ConfigError(
        f"with_info cannot add `ids` and `valid` to this {type(tree).__name__}. It needs a list, a tuple, or a dict "
        "without those keys. Read loader.info instead."
    )


def pickling_collate(collate: Callable[..., Any] | None, keys: Mapping[str, Any]) -> PicklingCollate:
    """Return the collate function for `keep_types=True`. `keys` are the other arguments of `local()`."""
    changes = [change for change in keys.get("changes") or () if isinstance(change, Mapping)]
    for key in ("batch_ops", "device_ops", "ragged"):
        if any(each.get(key) for each in (keys, *changes)):
            raise ConfigError(
                f"{key} works on the fields of a plain batch, and keep_types=True sends objects. Do that in collate_fn."
            )
    if collate:
        return PicklingCollate(collate)
    try:
        return PicklingCollate(importlib.import_module("torch.utils.data").default_collate)
    except ImportError:
        raise ConfigError("keep_types=True needs a collate_fn, or PyTorch for its default_collate.") from None
