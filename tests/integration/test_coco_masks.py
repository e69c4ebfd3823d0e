"""COCO's masks, against pycocotools."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as reference

from batchwell_workers.formats.annotations.coco_masks import RunLengths, to_masks

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SIDES = st.integers(1, 40)
COORDINATES = st.integers(-10, 50).map(float) | st.integers(-100, 500).map(lambda n: n / 10) | st.floats(-10, 50)
POLYGONS = st.lists(st.tuples(COORDINATES, COORDINATES), min_size=3, max_size=9).map(lambda ps: [*sum(ps, ())])


def assert_equal_masks(polygons, height, width):
    wanted = reference.decode(reference.merge(reference.frPyObjects(polygons, height, width)))
    np.testing.assert_array_equal(to_masks([polygons], height, width)[0], wanted, strict=True)


@settings(max_examples=500, deadline=None)
@given(st.lists(POLYGONS, min_size=1, max_size=3), SIDES, SIDES)
def test_any_polygons(polygons, height, width):
    assert_equal_masks(polygons, height, width)


def test_polygons_as_large_as_cocos():
    rng = np.random.default_rng(0)
    for _ in range(300):
        assert_equal_masks([rng.uniform(-20, 660, 2 * rng.integers(3, 40)).round(2).tolist()], 480, 640)


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.999, 1])
def test_run_lengths_plain_and_compressed(share):
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (1, 9), (7, 1), (33, 50), (480, 640)]:
        mask = np.asfortranarray(rng.random((height, width)) < share).view(np.uint8)
        runs = np.diff(np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=2)), prepend=0).tolist()
        codes = [RunLengths((height, width), counts) for counts in (runs, reference.encode(mask)["counts"].decode())]
        np.testing.assert_array_equal(to_masks(codes, height, width), np.stack([mask, mask]), strict=True)
