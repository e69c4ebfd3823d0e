"""Tensors beside a bare TCP socket, photos beside a torchvision DataLoader, start-up time and memory."""

import multiprocessing
import socket
import statistics
import time

import batchwell
import data
import harness

BATCH = 64
ROW = 224 * 224 * 3


def _send_for_ever(port):
    payload = bytes(range(256)) * (BATCH * ROW // 256)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        try:
            while True:
                connection.sendall(payload)
        except ConnectionError:
            pass


def bare_socket(seconds):
    """One process sends one batch's bytes again and again; this one receives them into one buffer."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = multiprocessing.get_context("spawn").Process(target=_send_for_ever, args=(server.getsockname()[1],))
        sender.start()
        with server.accept()[0] as connection:
            buffer = bytearray(BATCH * ROW)
            result = harness.rate(iter(lambda: connection.recv_into(buffer, 0, socket.MSG_WAITALL) / ROW, 0), seconds)
    sender.join()
    return result


def torchvision_photos(folder, seconds):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    return harness.torch_rate(ImageFolder(folder, transform), BATCH, seconds)


def torchvision_tensor_photos(folder, seconds):
    """As torchvision's docs advise for speed: its own decoder, and transforms on uint8 tensors."""
    from functools import partial

    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    transform = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    return harness.torch_rate(ImageFolder(folder, transform, loader=partial(decode_image, mode="RGB")), BATCH, seconds)


def start_up(folder, rounds):
    firsts, memories = [], []
    for _ in range(rounds):
        launched = time.perf_counter()
        with (
            harness.command_line_service(folder, "--port", 0, "--workers", harness.WORKERS) as (process, url),
            batchwell.Loader(url) as loader,
        ):
            for at, _ in enumerate(loader):
                if at == 0:
                    firsts.append(time.perf_counter() - launched)
            memories.append(sum(map(harness.resident, harness.family(process.pid))) / 1e6)
    print(f"\nlaunch to first batch of photos: {statistics.median(firsts):.2f} s (at most {max(firsts):.2f})")
    print(f"service and workers after an epoch: {max(memories):.0f} MB resident, the arena aside")


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    parser.add_argument("--only", choices=["tensors", "photos", "start-up"])
    given = parser.parse_args()
    seconds, photos = given.seconds, data.photos(given.data, given.photos)
    print(harness.machine())
    if given.only in (None, "tensors"):
        config = harness.one_stream({"type": "arrays", "path": data.tensors(given.data)}, batch_size=BATCH)
        contenders = {
            "batchwell, HTTP": lambda: harness.our_rate(config, seconds),
            "batchwell, websocket": lambda: harness.our_rate(config, seconds, "ws"),
            "bare TCP socket": lambda: bare_socket(seconds),
        }
        harness.compare(f"tensors: shuffled rows of {ROW:,} bytes", contenders, given.rounds)
    if given.only in (None, "photos"):
        ops = [{"op": "random_resized_crop", "size": 224}, {"op": "flip"}]
        config = harness.one_stream({"type": "images", "path": photos}, ops=ops, batch_size=BATCH)
        contenders = {
            "batchwell, HTTP": lambda: harness.our_rate(config, seconds),
            "DataLoader, torchvision on tensors": lambda: harness.in_own_process(
                torchvision_tensor_photos, photos, seconds
            ),
            "DataLoader, torchvision on PIL": lambda: harness.in_own_process(torchvision_photos, photos, seconds),
        }
        size = statistics.mean(path.stat().st_size for path in photos.rglob("*.jpg"))
        harness.compare(f"photos: {data.PHOTOS:,} JPEGs of {size / 1000:.0f} KB on average", contenders, given.rounds)
    if given.only in (None, "start-up"):
        start_up(photos, given.rounds)


if __name__ == "__main__":
    main()
