"""`local()` beside a DataLoader, on torch's own objects."""

import torch
from torch.utils.data import DataLoader, Subset
from torchvision.transforms import v2

import batchwell
from batchwell._local.change_watch import ChangeWatch


class Pictures:
    def __init__(self):
        self.images, self.transform = torch.arange(6 * 64.0).reshape(6, 1, 8, 8), v2.CenterCrop(2)

    def __len__(self):
        return 6

    def __getitem__(self, id):
        return self.transform(self.images[id])

    def __getitems__(self, ids):
        return [-self[id] for id in ids]


def test_a_subset_whose_transform_grows_gives_a_dataloaders_batches(caplog):
    subset = Subset(Pictures(), [4, 0, 2])
    options = {"batch_size": 2, "shuffle": False, "num_workers": 0, "persistent_workers": False}
    with batchwell.local(subset, output="torch", **options) as loader:
        for size in (2, 4):
            subset.dataset.transform.size = (size, size)
            assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in DataLoader(subset, **options)]
    assert not caplog.records


def test_tensors_as_weights_and_subset():
    weights = torch.tensor([1, 0, 0, 3, 5, 5], dtype=torch.bfloat16, requires_grad=True)
    with batchwell.local(range(6), weights=weights, subset=torch.arange(6) < 4, samples=8, workers=1) as loader:
        assert sorted(loader[0].tolist()) == [0] * 2 + [3] * 6


def test_using_a_data_set_is_no_change_to_it():
    pictures = Pictures()
    pictures.transform = v2.Compose([v2.RandomCrop(4), v2.Normalize([0.5], [0.5]), torch.nn.Conv2d(1, 1, 1)])
    watch = ChangeWatch({"dataset": pictures})
    assert pictures[0].shape == (1, 4, 4) and watch.changed_objects() == []
    pictures.images[5] += 1
    assert watch.changed_objects() == ["dataset"]
