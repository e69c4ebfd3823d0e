"""`batch_ops`, `one_of`, and the key `p`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from batchwell import ConfigError, SampleError
from support.inline import Inline, photo_folder, save

SMALL = [{"op": "resize", "size": [24, 32]}]
MIXUP, CUTMIX = {"op": "mixup"}, {"op": "cutmix"}


@pytest.fixture(scope="module")
def greys(tmp_path_factory):
    """One image for each class, whose pixels are all 50 times its label."""
    root = tmp_path_factory.mktemp("greys")
    for label in range(5):
        save(root / f"class{label}" / "0.png", np.full((24, 32, 3), 50 * label, np.uint8))
    return root


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return photo_folder(tmp_path_factory.mktemp("photos"))


def mixed(root, *batch_ops, ops=(), **keys):
    return Inline("images", root, ops, {"batch_ops": list(batch_ops), **keys})


@pytest.mark.parametrize("op", [MIXUP, CUTMIX, {"op": "one_of", "ops": [MIXUP, CUTMIX], "p": 0.7}])
@pytest.mark.parametrize("ops", [[], [{"op": "normalize"}, {"op": "channels_first"}]], ids=["bytes", "floats"])
def test_the_labels_are_the_shares_of_the_pixels(greys, op, ops):
    stream, shares = mixed(greys, op, ops=ops), set()
    for epoch in range(12):
        batch = stream.all(epoch=epoch)
        assert (batch["label"].dtype, batch["label"].shape) == (np.float32, (5, 5))
        assert batch["image"].dtype == (np.float32 if ops else np.uint8) and len(batch["path"]) == 5
        assert_allclose(batch["label"].sum(1), 1, rtol=1e-6)
        means = batch["image"].mean((1, 2, 3)) * (255 if ops else 1)
        assert_allclose(means, batch["label"] @ np.arange(0, 250, 50), atol=1e-3 if ops else 1)
        shares.add(float(batch["label"][1, 1]))
        assert stream.encoded(epoch=epoch) == stream.encoded(epoch=epoch)
    assert len(shares) > 5


@pytest.mark.parametrize("op", [{**MIXUP, "p": 0}, {"op": "one_of", "ops": [CUTMIX], "p": 0}])
def test_labels_are_rows_of_shares_also_when_nothing_is_mixed(greys, op):
    assert_array_equal(mixed(greys, op).all()["label"], np.eye(5, dtype=np.float32), strict=True)


def test_label_smoothing_and_num_classes(greys):
    label = mixed(greys, {**MIXUP, "p": 0, "num_classes": 10, "label_smoothing": 0.1}).all()["label"]
    assert_allclose(label, np.eye(5, 10) * 0.9 + 0.01, rtol=1e-6)


def doubled(batch, rng):
    assert isinstance(batch["image"], np.ndarray) and isinstance(batch["path"][0], str)
    return {**batch, "label": batch["label"] * 2, "noise": rng.random(len(batch["path"]))}


def broken(batch):
    raise KeyError("on purpose")


def test_array_ops_and_user_code_run_on_the_batch(greys):
    call = {"op": "call", "call": f"{__file__}:doubled"}
    stream = mixed(greys, CUTMIX, call, {"op": "normalize"}, {"op": "channels_first"})
    batch = stream.all()
    assert (batch["image"].shape, batch["image"].dtype) == ((5, 3, 24, 32), np.float32)
    assert_allclose(batch["label"].sum(1), 2, rtol=1e-6)
    assert batch["path"][4] == "class4/0.png" and stream.encoded("png").startswith(b"\x89PNG")
    assert_array_equal(stream.all()["noise"], batch["noise"])
    with pytest.raises(SampleError, match=r"(?s)batch_ops\[0\] failed on ids .*on purpose"):
        mixed(greys, {"op": "call", "call": f"{__file__}:broken"}).all()


def test_batch_ops_act_on_columns_and_packed_rows_too(tmp_path):
    np.savez(tmp_path / "a.npz", image=np.eye(4, dtype=np.float32).reshape(4, 2, 2), label=np.arange(4))
    batch = Inline("arrays", tmp_path / "a.npz", stream={"batch_ops": [{**MIXUP, "num_classes": 4}]}).all()
    assert_allclose(batch["image"].reshape(4, 4), batch["label"], rtol=1e-6)
    np.savez(tmp_path / "b.npz", input_ids=np.arange(12).reshape(4, 3))
    keys = {"pack": {"length": 6}, "batch_ops": [{"op": "cast", "field": "labels", "dtype": "int32"}]}
    assert Inline("arrays", tmp_path / "b.npz", stream=keys).all()["labels"].dtype == np.int32


def test_batch_ops_can_change_during_a_run(greys):
    plain, stream = mixed(greys, MIXUP), mixed(greys, MIXUP, changes=[{"epoch": 2, "batch_ops": [{**MIXUP, "p": 0}]}])
    assert stream.encoded(epoch=1) == plain.encoded(epoch=1)
    assert_array_equal(stream.all(epoch=2)["label"], np.eye(5))


def test_all_that_decides_a_batch_is_in_the_fingerprint(greys, tmp_path):
    choices = [[], [MIXUP], [CUTMIX], [{**MIXUP, "alpha": 0.2}], [{"op": "one_of", "ops": [MIXUP, CUTMIX]}]]
    choices += [[{"op": "one_of", "ops": [CUTMIX, MIXUP]}], [{"op": "one_of", "ops": [MIXUP, {**CUTMIX, "alpha": 2}]}]]
    assert len({mixed(greys, *ops).fingerprint for ops in choices}) == len(choices)
    save(tmp_path / "a" / "0.png", np.zeros((4, 4, 3), np.uint8))
    before = mixed(tmp_path, MIXUP).fingerprint
    (tmp_path / "b").mkdir()  # a class without images, which makes the labels wider
    assert mixed(tmp_path, MIXUP).fingerprint != before


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ops": [MIXUP]}, r"ops\[0\]: it mixes the rows of a batch. Put it in the stream's `batch_ops`"),
        ({"ops": [{"op": "one_of", "ops": [MIXUP]}]}, "it mixes the rows of a batch"),
        ({"batch_ops": [{"op": "flip"}]}, r"batch_ops\[0\]: it acts on one sample"),
        ({"batch_ops": [{**MIXUP, "num_classes": 3}]}, "a label is 3; the classes are numbered from 0 to 2"),
        ({"batch_ops": [{**MIXUP, "label": "path"}]}, "'path' is text"),
        ({"batch_ops": [MIXUP], "ragged": ["image"]}, "'image' is ragged"),
        ({"batch_ops": [MIXUP], "ops": [{"op": "rename", "fields": {"path": "mask"}}]}, "cannot mix .?mask"),
        ({"ops": [{"op": "one_of", "ops": [{"op": "channels_first"}]}]}, "cannot be one choice among others"),
        ({"ops": [{"op": "one_of", "ops": [{"op": "flop"}]}]}, r"ops\[0\]: ops\[0\] has an unknown op 'flop'"),
        ({"ops": [{"op": "one_of", "ops": [{"op": "flip"}], "weights": [1, 2]}]}, "for 1 op; give one each"),
        ({"ops": [{"op": "gray", "p": 0.2}]}, "Set channels = 3"),
        ({"ops": [{"op": "solarize", "threshold": 0.5, "p": 1}]}, "the pixels run from 0 to 255"),
        ({"ops": [{"op": "blur", "kernel_size": 4}]}, "it must be odd"),
        ({"ops": [{"op": "erase", "value": -1, "p": 1}]}, "which a field of uint8 cannot hold"),
        ({"ops": [{"op": "normalize"}, {"op": "rand_augment"}]}, "Put it before normalize"),
        ({"ops": [{"op": "rand_augment", "magnitude": 31}]}, "it must be below num_magnitude_bins"),
        ({"ops": [{"op": "resize", "size": [8, 8], "max_size": 9}]}, "size must be one number"),
    ],
)
def test_mistakes_are_explained(greys, keys, message):
    with pytest.raises(ConfigError, match=message):
        Inline("images", greys, stream=keys).all()


@pytest.mark.parametrize(
    "op",
    [
        {"op": "random_crop", "size": [24, 32], "padding": 9},
        {"op": "random_resized_crop", "size": [24, 32], "scale": [0.1, 0.8]},
        {"op": "affine"},
        {"op": "affine", "rotation": [20, 20], "scale": 0, "shift": 0},
        {"op": "warp"},
        {"op": "color_jitter"},
        {"op": "gray", "channels": 3},
        {"op": "solarize"},
        {"op": "blur", "sigma": 2},
        {"op": "erase"},
        {"op": "one_of", "ops": [{"op": "flip", "p": 1}, {"op": "blur", "sigma": [1, 2]}]},
    ],
    ids=lambda op: op["op"],
)
def test_p_leaves_the_other_draws_where_they_were(photos, op):
    def images(*ops):
        stream = Inline("images", photos, [*SMALL, *ops])
        return np.concatenate([stream.all(epoch=epoch)["image"] for epoch in range(10)])

    some = images({**op, "p": 0.3})
    is_changed, is_kept = ((some == other).all((1, 2, 3)) for other in (images({**op, "p": 1}), images()))
    assert (is_changed | is_kept).all() and 0.18 < is_changed.mean() < 0.42


def test_a_first_op_that_is_left_out_gets_the_whole_photo(photos):
    crop = {"op": "random_resized_crop", "size": 8, "scale": [0.05, 0.1], "p": 0.01}
    assert_array_equal(*(Inline("images", photos, ops).all(batch_size=1)["image"] for ops in ([crop], [])))


def test_one_of_follows_its_weights(greys):
    choices = [{"op": "solarize", "threshold": 0, "p": 1}, {"op": "flip"}, {"op": "erase", "p": 1, "value": 1}]
    stream = Inline("images", greys, [{"op": "one_of", "ops": choices, "weights": [3, 1, 0]}])
    brightest = [int(stream.all(epoch=epoch, batch_size=1)["image"].max()) for epoch in range(200)]
    assert set(brightest) == {0, 255} and 130 < brightest.count(255) < 170


def repeated_label(sample, times):
    return {**sample, "label": np.full(times, sample["label"])}


def test_a_class_number_in_an_array_of_its_own_is_no_row_of_shares(greys):
    one, two = ({"op": "call", "call": f"{__file__}:repeated_label", "args": {"times": times}} for times in (1, 2))
    assert_array_equal(mixed(greys, {**MIXUP, "p": 0}, ops=[one]).all()["label"], np.eye(5))
    with pytest.raises(ConfigError, match="holds 2, so it is not class shares"):
        mixed(greys, MIXUP, ops=[two]).all()


@pytest.mark.parametrize("keys", [{"label_smoothing": 0.1}, {"num_classes": 9}])
def test_keys_that_a_later_mixing_op_could_not_apply_are_refused(greys, keys):
    with pytest.raises(ConfigError, match="so set it there"):
        mixed(greys, {"op": "one_of", "ops": [MIXUP, CUTMIX | keys]})
