import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import batchwell
from batchwell import Loader
from batchwell._local import pickled_objects
from support.inline import photo_folder
from support.service import cast

LIBRARIES = Path(__file__).with_name("libraries.py")


def test_torch_opencv_and_albumentations_are_seeded_by_row(serve):
    streams = {name: {"source": {"type": "dataset", "call": f"{LIBRARIES}:{name}"}} for name in ("Drawing", "Pairs")}
    results = []
    for workers in (1, 3):
        served = serve(streams, workers=workers)
        with Loader(served.url, "Drawing", batch_size=4) as loader:
            batches = [*loader, *loader]
        results.append({name: [row.tobytes() for batch in batches for row in batch[name]] for name in batches[0]})
    assert results[0] == results[1]
    draws = [row for rows in results[0].values() for row in rows]
    assert len(set(draws)) == len(draws) == 9 * 48
    with Loader(served.url, "Pairs") as loader:
        a, b, c, d = loader[0]
    assert (a == b).all() and (c == d).all() and (a[0] != a[1]).any()


@pytest.mark.parametrize("transport", ["http", "ws"])
def test_a_tensor_dataset_gives_what_a_dataloader_gives(transport):
    dtypes = [torch.bfloat16, torch.float16, torch.bool, torch.complex64, torch.int64]
    dataset = torch.utils.data.TensorDataset(*(torch.randn(10, 3, 2).mT.to(dtype) for dtype in dtypes))
    with batchwell.local(
        dataset, batch_size=4, shuffle=False, output="torch", transport=transport, workers=1
    ) as loader:
        for ours, theirs in zip(loader, torch.utils.data.DataLoader(dataset, 4), strict=True):
            assert all(a.dtype == b.dtype and torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
            ours[0].zero_()


def test_local_sends_a_view_without_its_storage_and_keeps_the_default_dtype():
    with (
        pickled_objects.pack({"rows": torch.zeros(4)}) as small,
        pickled_objects.pack({"rows": torch.zeros(1 << 20)[:4]}) as view,
    ):
        assert os.fstat(view.fileno()).st_size - os.fstat(small.fileno()).st_size < 1000
    torch.set_default_dtype(torch.float64)
    try:
        with batchwell.local([0], ops=[lambda sample: torch.ones(1)], workers=1) as loader:
            assert loader[0].dtype == np.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_rank_comes_from_torch_distributed(serve, tmp_path):
    served = serve({"s": cast("Numbers")})
    script = (
        "import sys, batchwell, torch.distributed as d\n"
        f"loader = batchwell.Loader({served.url!r}, batch_size=10, with_info=True)\n"
        f"d.init_process_group('gloo', 'file://{tmp_path}/meeting', rank=int(sys.argv[1]), world_size=2)\n"
        "print([id for batch in loader for id in batch['id'][batch['valid']].tolist()])\n"
        "d.barrier(); d.destroy_process_group()"
    )
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"
    ]
    first, second = (json.loads(rank.communicate()[0].splitlines()[-1]) for rank in ranks)
    assert sorted(first + second) == list(range(103)) and len(first) == 52


def test_the_autoencoder_example_learns_to_remove_noise():
    script = Path(__file__).parents[2] / "examples" / "denoise.py"
    lines = subprocess.run([sys.executable, script], check=True, stdout=subprocess.PIPE).stdout.splitlines()
    last = {line["metric"]: line["value"] for line in map(json.loads, lines)}
    assert last["val_loss"] < last["val_input_loss"] / 2


def test_local_takes_a_dataloaders_own_arguments():
    dataset = [(torch.full((id % 3 + 1,), id), id) for id in range(11)]

    def collate_fn(samples):
        return torch.nn.utils.rnn.pad_sequence([rows for rows, _ in samples], True), torch.tensor(
            [n for _, n in samples]
        )

    options = {"shuffle": False, "num_workers": 0, "collate_fn": collate_fn, "drop_last": True, "sampler": None}
    with batchwell.local(dataset, 4, pin_memory=True, **options) as loader:
        for ours, theirs in zip(loader, torch.utils.data.DataLoader(dataset, 4, **options), strict=True):
            assert all(map(torch.equal, ours, theirs))
        assert len(loader.dataset) == 11


def test_tensors_are_views_of_the_frame_and_go_to_their_device(serve):
    served = serve({"s": cast("Numbers", size=4096)}, workers=1)
    with Loader(served.url, output="torch") as loader:
        assert not loader[0]["fill"].untyped_storage().resizable()  # it is NumPy's memory
    with Loader(served.url, device="meta", with_info=True, transform=lambda batch: [*batch.values()]) as loader:
        assert {tensor.device.type for batch in loader for tensor in batch} == {"meta"}
    for device in ("cuda:99", "gpu"):
        with pytest.raises(batchwell.ConfigError, match=f"device is '{device}'"):
            Loader(served.url, device=device)


def mock_cuda(monkeypatch):
    """Returns the mock of torch.cuda, and the list of the pinned buffers that have been asked for."""
    cuda, buffers, empty = MagicMock(), [], torch.empty
    cuda.device_count.return_value, cuda.current_device.return_value = 2, 1

    def allocate(*args, pin_memory=False, **keys):
        tensor = empty(*args, **keys)
        buffers.extend([tensor] if pin_memory else [])
        return tensor

    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "empty", allocate)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    return cuda, buffers


@pytest.mark.parametrize("options", [{}, {"transport": "http"}, {"transport": "ws"}, {"sampler": range(103)}], ids=str)
def test_a_frame_is_read_straight_into_pinned_memory(serve, monkeypatch, options):
    served, (_, buffers) = serve({"s": cast("Numbers", size=65536)}, workers=1), mock_cuda(monkeypatch)
    with (
        Loader(served.url, batch_size=16, pin_memory=True, **options) as loader,
        Loader(served.url, batch_size=16, **options) as plain,
    ):
        for batch, wanted in zip(loader, plain, strict=True):
            assert all(np.array_equal(batch[name], wanted[name]) for name in wanted)
            # torch guards a pinned buffer during a copy only if the tensor shares the buffer's own storage.
            assert batch["fill"].untyped_storage()._cdata in [each.untyped_storage()._cdata for each in buffers]


@pytest.mark.parametrize("order", [1, -1])
def test_device_ops_give_what_the_services_ops_give(serve, tmp_path, order):
    source, small = {"path": photo_folder(tmp_path / "photos")}, [{"op": "resize", "size": [20, 30]}]
    ops = [{"op": "normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}, {"op": "channels_first"}]
    served = serve({"plain": {"source": source, "ops": small}, "done": {"source": source, "ops": small + ops[::order]}})
    with Loader(served.url, "plain", device_ops=ops[::order]) as loader, Loader(served.url, "done") as wanted:
        image = loader[0]["image"]
        assert image.is_contiguous() and image.numpy().tobytes() == wanted[0]["image"].tobytes()
    for wrong, message in [
        ([{"op": "flip"}], "it takes two ops"),
        ([{"op": "normalize", "meen": 1}], "unknown key 'meen'"),
        ([{"op": "normalize", "mean": "high"}], r"device_ops\[0\] is .*high"),
        ([{"op": "normalize", "mean": 128, "std": 64}], "Divide mean and std by 255"),
        ([{"op": "normalize", "field": "images"}], "no field 'images'"),
        ([ops[1], ops[1]], "put the channels first already"),
    ]:
        with (
            pytest.raises(batchwell.ConfigError, match=message),
            Loader(served.url, "plain", device_ops=wrong) as loader,
        ):
            loader[0]


def test_a_copy_to_a_gpu_starts_in_the_background_and_is_awaited(serve, monkeypatch):
    """With CUDA mocked: it shows the order of the calls, and no more."""
    served, (cuda, _), threads = serve({"s": cast("Numbers")}, workers=1), mock_cuda(monkeypatch), set()

    def to(tensor, *args, **keys):
        threads.add(threading.current_thread().name)
        return cuda.pinned.to(*args, **keys)

    monkeypatch.setattr(torch.Tensor, "to", to)
    with Loader(served.url, device="cuda") as loader:
        moved = loader[0]["id"]
    cuda.pinned.to.assert_called_with(torch.device("cuda:1"), non_blocking=True)
    cuda.current_stream().wait_event.assert_called_once_with(cuda.Stream().record_event())
    moved.record_stream.assert_called_with(cuda.current_stream())
    assert threads == {"batchwell-prefetch"}


def test_a_loader_inside_a_dataloader_is_refused(serve):
    served = serve({"s": cast("Numbers")}, workers=1)
    script = (
        "import batchwell, sys, torch.utils.data as data\n"
        "class Wrapped(data.IterableDataset):\n"
        "    def __iter__(self): yield from batchwell.Loader(sys.argv[1])\n"
        "list(data.DataLoader(Wrapped(), None, num_workers=2, multiprocessing_context='fork'))"
    )
    done = subprocess.run([sys.executable, "-c", script, served.url], capture_output=True, text=True)
    assert done.returncode and "each would give the same batches" in done.stderr
    with Loader(served.url) as loader, pytest.raises(batchwell.ConfigError, match="repeat epoch 0"):
        list(torch.utils.data.DataLoader(loader, None))
