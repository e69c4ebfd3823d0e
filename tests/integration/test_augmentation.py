"""The ops of classification recipes against torchvision's: equal results for equal parameters, and equal draws."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy import stats
from torchvision.transforms import InterpolationMode, v2

from batchwell_workers.ops import make_op
from batchwell_workers.ops.auto_augment import TRANSFORMATIONS
from batchwell_workers.ops.mixup import beta
from batchwell_workers.order.rng import Key
from support.inline import photo

PIXELS = photo(75, 101)
DRAWS = 3000
THEIRS = {"rand_augment": v2.RandAugment, "trivial_augment": v2.TrivialAugmentWide}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def draws(at=0):
    return Key(0, 0, 0, at).draws(1)


def ours(table, pixels=PIXELS):
    return make_op(table, "op")({"image": pixels}, draws())["image"]


def tensor(pixels):
    return torch.from_numpy(pixels.copy()).movedim(-1, -3)


def array(image):
    return image.movedim(-3, -1).numpy()


def assert_one_distribution(one, other):
    assert stats.ks_2samp(one, other, method="asymp").pvalue > 1e-3


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("op", THEIRS)
def test_each_transformation_equals_torchvisions(op, interpolation):
    own = make_op({"op": op, "interpolation": interpolation, "fill": [10, 20, 30]}, "op")
    theirs = THEIRS[op](interpolation=InterpolationMode(interpolation), fill=(10, 20, 30))
    for name, (their_name, (magnitudes, signed)) in zip(
        TRANSFORMATIONS, theirs._AUGMENTATION_SPACE.items(), strict=True
    ):
        for bin, sign in [(0, 1), (9, 1), (9, -1), (17, -1), (30, 1)]:
            levels = magnitudes(31, *PIXELS.shape[:2])
            level = 0 if levels is None else float(levels[bin]) * (sign if signed else 1)
            wanted = theirs._apply_image_or_video_transform(
                Image.fromarray(PIXELS), their_name, level, theirs.interpolation, theirs._fill
            )
            errors = np.abs(own.transform({"image": PIXELS}, name, sign * bin / 30)["image"].astype(int) - wanted)
            # torchvision's magnitudes are float32, which tips a few pixels that lie on a tie.
            assert (errors > 1).mean() < 0.02, (name, bin, sign)


@pytest.mark.parametrize("op", THEIRS)
def test_transformations_are_drawn_as_torchvision_draws_them(op, monkeypatch):
    own, theirs, seen = make_op({"op": op}, "op"), THEIRS[op](), []
    monkeypatch.setattr(
        theirs, "_apply_image_or_video_transform", lambda image, *chosen, **_: seen.append(chosen) or image
    )
    for _ in range(DRAWS):
        theirs(torch.zeros(3, 4, 4))
    chosen = [each for at in range(DRAWS) for each in own.choose(draws(at))]
    assert len(chosen) == len(seen)
    places = list(theirs._AUGMENTATION_SPACE)
    assert_one_distribution([TRANSFORMATIONS.index(n) for n, _ in chosen], [places.index(n) for n, _ in seen])
    angles = [round(strength * own.limits.degrees, 3) for name, strength in chosen if name == "rotate"]
    assert_one_distribution(angles, [round(level, 3) for name, level in seen if name == "Rotate"])


@pytest.mark.parametrize(("kernel_size", "sigma"), [(23, 2.0), (23, 0.1), ([9, 3], 1.5), (5, 4.0)])
def test_blur(kernel_size, sigma):
    table = {"op": "blur", "kernel_size": kernel_size, "sigma": sigma}
    assert_allclose(ours(table), array(v2.GaussianBlur(kernel_size, sigma)(tensor(PIXELS))), atol=1)
    floats = PIXELS.astype(np.float32) / 255
    assert_allclose(ours(table, floats), array(v2.GaussianBlur(kernel_size, sigma)(tensor(floats))), atol=1e-4)


@pytest.mark.parametrize(("pixels", "threshold"), [(PIXELS, 128), (PIXELS, 0), (PIXELS.astype(np.float32) / 255, 0.3)])
def test_solarize(pixels, threshold):
    wanted = array(v2.RandomSolarize(threshold, 1)(tensor(pixels)))
    assert_array_equal(ours({"op": "solarize", "threshold": threshold}, pixels), wanted)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "box", "nearest"])
@pytest.mark.parametrize(("size", "max_size"), [(40, None), (40, 47), (130, 150)])
def test_resize(interpolation, size, max_size):
    made = ours({"op": "resize", "size": size, "max_size": max_size, "interpolation": interpolation})
    wanted = v2.Resize(size, InterpolationMode(interpolation), max_size)(Image.fromarray(PIXELS))
    assert made.shape == np.shape(wanted) and (np.abs(made.astype(int) - wanted) > 2).mean() < 0.03


def test_erase_draws_the_same_rectangles_and_noise():
    own, theirs = make_op({"op": "erase"}, "op"), v2.RandomErasing()
    assert own.chance == theirs.p
    found = [own.rectangle(draws(at), 75, 101) for at in range(DRAWS)]
    rectangles = np.array([(a.start, b.start, a.stop - a.start, b.stop - b.start) for a, b in found])
    wanted = [theirs.make_params([tensor(PIXELS)]) for _ in range(DRAWS)]
    for values, key in zip(rectangles.T, "ijhw", strict=True):
        assert_one_distribution(values, [each[key] for each in wanted])
    erased = v2.functional.erase(tensor(PIXELS), *rectangles[0].tolist(), torch.tensor([1, 2, 3])[:, None, None])
    assert_array_equal(ours({"op": "erase", "value": [1, 2, 3]}), array(erased))
    assert_array_equal(ours({"op": "erase", "value": [1, 2, 3]}, tensor(PIXELS).numpy()), erased.numpy())
    noise = ours({"op": "erase", "value": "random", "scale": [0.3, 0.3]}, np.full((3, 200, 200), np.nan, np.float32))
    assert_one_distribution(noise[np.isfinite(noise)], torch.randn(30_000))


@pytest.mark.parametrize("alpha", [0.01, 0.2, 1.0, 8.0])
def test_the_share_of_a_mix_is_beta_distributed(alpha):
    shares = np.array([beta(alpha, draws(at)) for at in range(DRAWS)])
    edges = [0.001, 0.1, 0.3, 0.5, 0.8, 0.999]
    assert_allclose((shares[:, None] <= edges).mean(0), stats.beta(alpha, alpha).cdf(edges), atol=0.03)


def mixed(op, images, at=0):
    own = make_op({"op": op, "num_classes": 4}, "op")
    own._annotations, own._classes = {}, 4
    batch = own({"image": images, "label": np.array([0, 1, 3])}, draws(at))
    return np.asarray(batch["image"]), batch["label"]


@pytest.mark.parametrize("op", ["mixup", "cutmix"])
def test_mixing_equals_torchvisions(op, monkeypatch):
    pixels = np.stack([photo(seed=seed) for seed in range(3)])
    floats = tensor(pixels).numpy() / np.float32(255)
    images, labels = mixed(op, floats)
    rows, columns = np.nonzero((images != floats).any((0, 1)))
    box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    share = float(labels[0, 0]) if op == "mixup" else 1 - (box[2] - box[0]) * (box[3] - box[1]) / (60 * 80)
    theirs = (v2.MixUp if op == "mixup" else v2.CutMix)(num_classes=4)
    monkeypatch.setattr(theirs, "make_params", lambda inputs: {"lam": share, "lam_adjusted": share, "box": box})
    wanted, wanted_labels = theirs(torch.from_numpy(floats), torch.tensor([0, 1, 3]))
    assert_allclose(images, wanted, atol=1e-6)
    assert_allclose(labels, wanted_labels, atol=1e-6)
    assert_allclose(mixed(op, pixels)[0], array(wanted) * 255, atol=1)


def test_cutmix_draws_the_same_patches():
    theirs, images = v2.CutMix(num_classes=4), np.zeros((3, 30, 50, 3), np.uint8)
    shares = [round(float(mixed("cutmix", images, at)[1][0, 0]), 5) for at in range(DRAWS)]
    wanted = [round(theirs.make_params([tensor(images)])["lam_adjusted"], 5) for _ in range(DRAWS)]
    assert_one_distribution(shares, wanted)
