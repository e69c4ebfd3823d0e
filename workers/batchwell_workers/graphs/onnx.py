"""A model in an ONNX file, on ONNX Runtime."""

import hashlib
from pathlib import Path
from typing import Any

from batchwell.errors import ConfigError, NodeError
from batchwell_workers.graphs.inference import DATATYPES
from batchwell_workers.graphs.model import Model, Tensor
from batchwell_workers.graphs.spec import NodeSpec
from batchwell_workers.runtime.extras import need
from batchwell_workers.usercode.context import Context

_TYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "bfloat16": "BF16", "string": "BYTES"}


class OnnxModel(Model):
    def __init__(self, spec: NodeSpec, context: Context) -> None:
        super().__init__(spec)
        path = context.path(spec.model or "")
        if not path.is_file() or not path.stat().st_size:
            raise ConfigError(
                f"model is {spec.model!r}, which is {'empty' if path.is_file() else 'a folder'}. Name a .onnx file."
            )
        self._weights = {file: _state(file) for file in _weight_files(path)}
        self._session = _load(path, spec)
        self.digest = _digest([path, *self._weights])
        self.inputs = [_tensor(each) for each in self._session.get_inputs()]
        self.outputs = [_tensor(each) for each in self._session.get_outputs()]
        if odd := [tensor for tensor in self.inputs if tensor.datatype not in DATATYPES]:
            raise ConfigError(f"the input {odd[0].name!r} of {spec.model} is no plain tensor. Run it in a `call`.")
        self.check_names()
        wanted = spec.fetched.values()
        self.outputs = [tensor for tensor in self.outputs if tensor.name in wanted or not wanted]

    def infer(self, tensors: dict[str, Any], outputs: list[str]) -> dict[str, Any]:
        outputs = outputs or [tensor.name for tensor in self.outputs]
        for name, array in tensors.items():
            if array.dtype.hasobject:  # ONNX Runtime would convert bytes to their repr
                tensors[name] = array = array.copy()
                array.flat = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        found = self._session.run(outputs, tensors)
        for file, was in self._weights.items():  # ONNX Runtime maps these files, so a write changes the model
            if (now := _state(file))[:1] == was[:1] and now != was:
                raise NodeError(f"the weights in {file.name} have changed since the service started. Restart it.")
        return dict(zip(outputs, found, strict=True))


def _load(path: Path, spec: NodeSpec) -> Any:
    runtime = need("onnxruntime", "onnx", "a model")
    runtime.disable_telemetry_events()
    kind, _, number = (spec.device or "cpu").partition(":")
    provider = f"{kind.upper()}ExecutionProvider"
    if provider not in runtime.get_available_providers():
        raise ConfigError(
            f"device is {spec.device!r}, and this ONNX Runtime has no CUDA. Install onnxruntime-gpu in place of "
            'onnxruntime, or set device = "cpu".'
        )
    if kind == "cuda" and hasattr(runtime, "preload_dlls"):  # since version 1.21
        runtime.preload_dlls()  # pip installs CUDA and cuDNN where the system's loader does not look
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = spec.threads or 1, 3
    # By default cuDNN picks its algorithms by timing them, so that two workers may differ in the last bits.
    settings = {"device_id": int(number or 0), "cudnn_conv_algo_search": "HEURISTIC"} if kind == "cuda" else {}
    try:
        session = runtime.InferenceSession(str(path), options, [(provider, settings)])
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        raise ConfigError(f"ONNX Runtime cannot load {spec.model}: {error!s:.1000}") from None
    if provider not in session.get_providers():  # ONNX Runtime falls back to the CPU with only a warning
        raise ConfigError(f'device is {spec.device!r}, which ONNX Runtime could not open. Check it, or use "cpu".')
    session.disable_fallback()
    return session


def _tensor(described: Any) -> Tensor:
    kind = described.type.removeprefix("tensor(").removesuffix(")")
    return Tensor(
        described.name, _TYPES.get(kind, kind.upper()), [s if isinstance(s, int) else -1 for s in described.shape]
    )


def _state(file: Path) -> tuple[int, ...]:
    try:
        return (status := file.stat()).st_ino, status.st_size, status.st_mtime_ns
    except OSError:
        return ()


def _weight_files(path: Path) -> list[Path]:
    """Return the external files that hold a model's weights."""
    onnx, protobuf = (need(name, "onnx", "a model") for name in ("onnx", "google.protobuf.message"))
    try:
        tensors = onnx.external_data_helper._get_all_tensors(onnx.load(path, "protobuf", load_external_data=False))
    except protobuf.DecodeError:  # the file is in ONNX Runtime's own format, or is damaged, which loading reports
        return []
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path.parent / name for name in sorted(names) if (path.parent / name).is_file()]


def _digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for part in files:
        with open(part, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
