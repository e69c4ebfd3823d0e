"""The Open Inference Protocol's routes, through NVIDIA's own client."""

from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.graphs import graph, node

ROOT = Path(__file__).parents[2]


def tensor(name, array, binary):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def test_every_datatype_comes_back(serve):
    served = serve({}, graphs={"echo": graph(only=node("same"))})
    arrays = {code: np.arange(6).reshape(2, 3).astype(code) for code in "?BHILbhilfd"}
    arrays["text"] = np.array([[b"a", "é".encode()], [b"", b"b"]], object)
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("echo")
        assert not client.is_model_ready("other") and client.get_model_metadata("echo", "1")["name"] == "echo"
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        for binary, compression in ((False, None), (True, None), (True, "gzip"), (True, "deflate")):
            sent = arrays | ({"half": np.float16([0.1]), "raw": np.array([b"\xff\0"], object)} if binary else {})
            result = client.infer(
                "echo",
                [tensor(name, array, binary) for name, array in sent.items()],
                outputs=[triton.InferRequestedOutput(name, binary) for name in sent],
                request_id="r1",
                request_compression_algorithm=compression,
            )
            assert result.get_response()["id"] == "r1"
            for name, array in sent.items():
                back = result.as_numpy(name)
                back = np.char.encode(back.astype(str)).astype(object) if name == "text" and not binary else back
                assert back.dtype == array.dtype and np.array_equal(back, array)
        with pytest.raises(InferenceServerException, match="no output 'absent'"):
            client.infer("echo", [tensor("x", np.ones(1), True)], outputs=[triton.InferRequestedOutput("absent")])


def test_the_ensemble_takes_encoded_images(serve):
    served = serve(ROOT / "config" / "ensemble.toml", workers=1)
    files = sorted((ROOT / "examples" / "data" / "photos" / "val").glob("*/*.png"))
    with triton.InferenceServerClient(f"127.0.0.1:{served.port}") as client:
        result = client.infer("classify", [tensor("image", np.array([f.read_bytes() for f in files], object), True)])
    assert result.as_numpy("shape").tolist() == [file.parent.name.encode() for file in files]
    assert result.as_numpy("chances").shape == (4, 2)
