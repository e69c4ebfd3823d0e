"""3-frame windows from folders of frames and from video, beside a DataLoader that does the same work."""

import itertools
from functools import partial

import batchwell
import data
import harness

WINDOW, BATCH = 3, 16
CROP = [{"op": "random_resized_crop", "size": 224}, {"op": "flip"}]
OUTPUTS = {
    "input": [{"op": "color_jitter", "hue": 0.03, "saturation": 0.2}, {"op": "resize", "size": 112}],
    "target": [],
}


def _transforms():
    from torchvision.transforms import v2

    crop = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    turn = v2.RandomAffine(10, (0.05, 0.05), (0.95, 1.05), interpolation=v2.InterpolationMode.BILINEAR)
    return crop, turn, v2.Compose([v2.ColorJitter(hue=0.03, saturation=0.2), v2.Resize(112)])


class FrameWindows:
    """A torchvision v2 transform makes one draw for a stacked tensor, and for a list of PIL images too."""

    def __init__(self, folder, on_tensors, with_outputs):
        clips = [sorted(clip.iterdir(), key=lambda path: int(path.stem)) for clip in folder.iterdir()]
        self.windows = [
            list(map(str, clip[at : at + WINDOW])) for clip in clips for at in range(len(clip) - WINDOW + 1)
        ]
        self.on_tensors, self.with_outputs, (self.crop, self.turn, self.input) = on_tensors, with_outputs, _transforms()

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, id):
        import torch
        from PIL import Image
        from torchvision.io import decode_image
        from torchvision.transforms.v2.functional import pil_to_tensor

        if self.on_tensors:
            window = self.crop(torch.stack([decode_image(path, "RGB") for path in self.windows[id]]))
        else:
            window = self.crop([Image.open(path).convert("RGB") for path in self.windows[id]])
        outputs = [target := self.turn(window), self.input(target)] if self.with_outputs else [window]
        return [output if self.on_tensors else torch.stack(list(map(pil_to_tensor, output))) for output in outputs]


def frames(given):
    folder = data.clips(given.data, given.photos)
    source = {"type": "frames", "path": folder, "window": WINDOW}
    works = {
        "cropped and flipped": {"ops": CROP},
        "also turned, as two outputs": {"ops": [*CROP, {"op": "affine"}], "outputs": OUTPUTS},
    }
    for work, keys in works.items():
        contenders = {
            "batchwell": partial(harness.our_rate, harness.one_stream(source, batch_size=BATCH, **keys), given.seconds)
        }
        for kind in ("tensors", "PIL"):
            dataset = FrameWindows(folder, kind == "tensors", "outputs" in keys)
            contenders[f"DataLoader, torchvision on {kind}"] = partial(
                harness.in_own_process, harness.torch_rate, dataset, BATCH, given.seconds
            )
        harness.compare(f"frames: 500×375 JPEGs, {work}", contenders, given.rounds, "windows/s")


class VideoWindows:
    """Seeks to the keyframe before a window, in a file that each worker keeps open."""

    def __init__(self, path):
        import av

        with av.open(path) as container:
            self.times = sorted(packet.pts for packet in container.demux(video=0) if packet.size)
        self.path, self.container, self.crop = path, None, _transforms()[0]

    def __len__(self):
        return len(self.times) - WINDOW + 1

    def __getitem__(self, id):
        import av
        import torch

        self.container = self.container or av.open(self.path)
        self.container.seek(self.times[id], stream=self.container.streams.video[0])
        wanted = (frame for frame in self.container.decode(video=0) if frame.pts >= self.times[id])
        window = [torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in itertools.islice(wanted, WINDOW)]
        return [self.crop(torch.stack(window).permute(0, 3, 1, 2))]


def _video_stream(path):
    return harness.one_stream({"type": "frames", "path": path, "window": WINDOW}, ops=CROP, batch_size=BATCH)


def video(given):
    for times in (1, 100):
        path = data.looped_video(given.data, given.video, times)
        dataset = VideoWindows(path)
        contenders = {
            "batchwell": partial(harness.our_rate, _video_stream(path), given.seconds),
            "DataLoader that seeks with PyAV": partial(
                harness.in_own_process, harness.torch_rate, dataset, BATCH, given.seconds
            ),
        }
        harness.compare(f"video: {len(dataset.times):,} frames", contenders, given.rounds, "windows/s")


def memory(given):
    print("\nthe largest worker's private memory after 20 batches")
    for times in (1, 10, 100, 1000):
        path = data.looped_video(given.data, given.video, times)
        with harness.serve(_video_stream(path)) as service, batchwell.Loader(service.url) as loader:
            for _ in itertools.islice(harness.epochs(loader), 20):
                pass
            most = max(map(harness.anonymous, harness.family(service.pid)[1:]))
            print(f"  {loader.samples + WINDOW - 1:>8,} frames: {most / 1e6:.0f} MB")


def main():
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    parser.add_argument("video", help="any short H.264 file")
    harness.run_parts(parser, frames, video, memory)


if __name__ == "__main__":
    main()
