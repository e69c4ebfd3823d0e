"""A data set of coloured rectangles. Each pixel says which object it shows, so every annotation can be checked."""

import numpy as np

from support.inline import Inline

RAGGED = ["boxes", "box_labels", "masks", "keypoints", "iscrowd"]
ANNOTATIONS = {"boxes": "boxes", "masks": "instances", "keypoints": "keypoints", "mask": "mask"}
OBJECTS = 3


def shade(label):
    return 130 + 3 * label


class Scenes:
    """Sample `id` has the objects 3 × id and the next two, of which the red channel is `shade`. Sample 5 has none."""

    classes = [f"class {number}" for number in range(40)]  # noqa: RUF012

    def __init__(self, bad=()):
        self.bad = bad

    def __len__(self):
        return 12

    def __getitem__(self, id):
        if id in self.bad:
            raise ValueError("broken on purpose")
        height, width = (60, 90) if id % 2 else (96, 72)
        count = 0 if id == 5 else OBJECTS
        boxes = np.array([[4 + 22 * at, 6 + 14 * at, 22 + 22 * at, 26 + 14 * at] for at in range(count)]).reshape(-1, 4)
        labels = np.arange(count) + OBJECTS * id
        image, masks = np.zeros((height, width, 3), np.uint8), np.zeros((count, height, width), np.uint8)
        for (left, top, right, bottom), label, mask in zip(boxes, labels, masks, strict=True):
            image[top:bottom, left:right], mask[top:bottom, left:right] = (shade(label), 0, 255), 1
        centres = np.concatenate([(boxes[:, :2] + boxes[:, 2:] - 1) / 2, np.full((count, 1), 2)], 1)[:, None]
        return {
            "image": image,
            "boxes": boxes,
            "box_labels": labels,
            "iscrowd": labels % 2,
            "masks": masks,
            "keypoints": centres,
            "mask": (masks * (labels[:, None, None] + 1)).sum(0).astype(np.uint8),
            "number": id,
        }


def scenes(ops, bad=(), **keys):
    keys = {"ragged": RAGGED, "annotations": ANNOTATIONS, **keys}
    return Inline("dataset", None, ops, keys, call=f"{__file__}:Scenes", args={"bad": list(bad)}, deterministic=True)


def rows(batch, prefix=""):
    names = [name.removeprefix(prefix) for name in batch if name.startswith(prefix)]
    return [dict(zip(names, row, strict=True)) for row in zip(*(batch[prefix + name] for name in names), strict=True)]


def extent(mask):
    ys, xs = np.nonzero(mask)
    return [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


def assert_in_step(row, checks_color=True, box_tolerance=1.5):
    """Check that the pixels, the semantic mask and each object's box, mask, keypoint and labels all agree."""
    assert row["boxes"].dtype == row["keypoints"].dtype == np.float32
    assert row["masks"].shape == (len(row["boxes"]), *row["image"].shape[:2])
    assert row["iscrowd"].tolist() == (row["box_labels"] % 2).tolist()
    for box, label, mask, ((x, y, seen),) in zip(
        row["boxes"], row["box_labels"], row["masks"], row["keypoints"], strict=True
    ):
        assert set(np.unique(mask)) <= {0, 1}
        if mask.sum() > 30 and min(box[2:] - box[:2]) > 6:  # the colour of a sliver is blended with its edge
            assert (row["mask"][mask > 0] == label + 1).all()
            np.testing.assert_allclose(extent(mask), box, atol=box_tolerance)
            assert not checks_color or np.median(row["image"][mask > 0, 0]) == shade(label)
            if seen and 0 <= x <= mask.shape[1] - 1 and 0 <= y <= mask.shape[0] - 1:
                assert mask[max(round(y) - 1, 0) : round(y) + 2, max(round(x) - 1, 0) : round(x) + 2].any()
