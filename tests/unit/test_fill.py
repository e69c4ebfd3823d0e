"""`fill` and `mask_fill` of the ops that pad."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from batchwell import ConfigError
from batchwell_workers.runtime import notes
from support.inline import Inline, photo

STILL = {"rotation": 0, "scale": 0, "shift": 0, "border": "zero"}
PADDING = [
    {"op": "center_crop", "size": 100},
    {"op": "random_crop", "size": [70, 90], "padding": 8},
    {"op": "affine", "rotation": [30, 30], "border": "zero"},
    {"op": "warp", "amount": 0.1, "border": "zero"},
]


@pytest.fixture
def stream(tmp_path):
    def make(*ops, image=None):
        image = np.full((60, 80, 3), 200, np.uint8) if image is None else image
        np.savez(tmp_path / "a.npz", image=image[None], mask=np.full((1, 60, 80), 7, np.uint8))
        notes.take()
        return Inline("arrays", tmp_path / "a.npz", ops)

    return make


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("table", PADDING, ids=lambda table: table["op"])
def test_the_padding_has_the_fills(stream, table, dtype):
    batch = stream({**table, "fill": [10, 20, 30], "mask_fill": 255}, image=np.full((60, 80, 3), 200, dtype)).all()
    assert np.unique(batch["mask"]).tolist() == [7, 255] and not notes.take()
    padding = batch["image"][batch["mask"] == 255]
    assert padding.min(0).tolist() == [10, 20, 30] and padding.max() < 200 and batch["image"].dtype == dtype


def test_a_crop_pads_as_pillow_does(stream):
    ours = stream({"op": "center_crop", "size": [70, 90], "fill": [1, 2, 3], "mask_fill": 0}, image=photo()).all()
    np.testing.assert_array_equal(ours["image"][0], ImageOps.expand(Image.fromarray(photo()), 5, (1, 2, 3)))


@pytest.mark.parametrize("table", PADDING, ids=lambda table: table["op"])
def test_a_mask_padded_without_mask_fill_is_warned_of_and_zero_ends_that(stream, table):
    unset = stream(table)
    frame = unset.encoded()
    (warning,) = notes.take()
    assert "mask_fill = 0" in warning and np.unique(unset.all()["mask"]).tolist() == [0, 7]
    assert stream({**table, "mask_fill": 0, "fill": 0}).encoded() == frame and not notes.take()  # with its fingerprint
    others = [stream({**table, key: 1}).fingerprint for key in ("fill", "mask_fill")]
    assert len({unset.fingerprint, *others}) == 3


@pytest.mark.parametrize("table", [{"op": "center_crop", "size": 40}, {"op": "affine"}, {"op": "affine", **STILL}])
def test_no_warning_where_nothing_is_padded(stream, table):
    assert (stream(table).all()["mask"] == 7).all() and not notes.take()


def test_fills_that_cannot_be_used(stream):
    crop = {"op": "center_crop", "size": 100}
    for table, complaint in [
        ({**crop, "fill": 0.5}, "fill is 0.5, which a field of uint8 cannot hold"),
        ({**crop, "fill": [1, 2]}, "has 3 channels"),
        ({**crop, "mask_fill": -100}, "mask_fill is -100, .* `cast`"),
        ({"op": "affine", "mask_fill": 255}, 'need border = "zero"'),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            stream(table).all()
    cast = {"op": "cast", "field": "mask", "dtype": "int64"}
    assert stream(cast, {**crop, "mask_fill": -100}).all()["mask"].min() == -100
