"""The layouts whose advised config reads through torchvision."""

import numpy as np
import pytest
from PIL import Image

from batchwell import Loader
from support.layouts import MASK, RESIZED_MASK, advised_config, first_batches, make


def test_cityscapes(serve, tmp_path):
    for split in ("train", "val"):
        name = f"{split}/ulm/ulm_000000_000019"
        make(tmp_path / "data", f"leftImg8bit/{name}_leftImg8bit.png", f"gtFine/{name}_gtFine_labelIds.png")
    (tmp_path / "advised.toml").write_text(advised_config(tmp_path / "data", "a Cityscapes data set"))
    served = serve(tmp_path / "advised.toml")
    for stream in ("train", "val"):
        with Loader(served.url, stream) as loader:
            assert loader[0]["image"].shape == (1, 512, 512, 3)
            np.testing.assert_array_equal(loader[0]["mask"], RESIZED_MASK[None], strict=True)


@pytest.mark.parametrize("given", ["", "VOCdevkit", "VOCdevkit/VOC2012"])
def test_pascal_voc_keeps_its_splits_and_leaves_out_images_without_masks(tmp_path, given):
    images = [f"JPEGImages/{name}.jpg" for name in "abcd"]
    root = make(tmp_path / "VOCdevkit/VOC2012", *images, "Annotations/a.xml", "SegmentationClass/a.png")
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    for split, names in {"train": "ab", "val": "c"}.items():
        (root / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(names))
        for name in names:
            mask = Image.fromarray(MASK)
            mask.putpalette(bytes(range(255, -1, -1)) * 3)
            mask.save(root / f"SegmentationClass/{name}.png")
    batches = first_batches(advised_config(tmp_path / given, "a Pascal VOC data set"))
    for split, count in {"train": 2, "val": 1}.items():
        np.testing.assert_array_equal(batches[split]["mask"], np.stack([RESIZED_MASK] * count), strict=True)
