"""PyTorch's DataLoader with persistent workers, and the same Dataset through batchwell.local()."""

from functools import partial

import torch
from common import JOB, WORKERS, Samples, drive, files, for_ever


class Torchvision:
    """As its docs advise for speed: its own decoder, and v2 transforms on uint8 tensors."""

    def __init__(self):
        from torchvision.io import decode_image
        from torchvision.transforms import v2

        steps = (
            [v2.Resize(256), v2.CenterCrop(224)]
            if JOB.work == "phone"
            else [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
        )
        self.files, self.decode, self.transform = files(), partial(decode_image, mode="RGB"), v2.Compose(steps)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, id):
        return self.transform(self.decode(self.files[id])).permute(1, 2, 0), id


if __name__ == "__main__":
    torch.set_num_threads(1)
    dataset = Torchvision() if "torchvision" in JOB.variant else Samples()
    if "local" in JOB.variant:
        import batchwell

        loader = batchwell.local(dataset, JOB.batch, num_workers=WORKERS, output="torch")
    else:
        loader = torch.utils.data.DataLoader(dataset, JOB.batch, True, num_workers=WORKERS, persistent_workers=True)
    drive(for_ever(loader))
