"""Small data sets with COCO files and Pascal VOC's XML."""

import json

import numpy as np
from PIL import Image

from support.inline import photo, save

SQUARE = [[10, 5, 30, 5, 30, 15, 10, 15]]


def annotation(image_id=1, **keys):
    return {"image_id": image_id, "category_id": 3, "bbox": [10, 5, 20, 10], "segmentation": SQUARE, **keys}


def coco_file(path, names=("a.png", "b.png"), annotations=None, **keys):
    """A COCO file about images of 40×20 pixels, whose ids count from 1."""
    images = [{"id": id, "file_name": name, "width": 40, "height": 20} for id, name in enumerate(names, 1)]
    categories = [{"id": 1, "name": "cat"}, {"id": 3, "name": "dog"}]
    annotations = [annotation()] if annotations is None else annotations
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories, **keys}))
    return path


def pictures(folder, *names):
    """Images of 40×20 pixels."""
    for name in names or ("a.png", "b.png"):
        save(folder / name, photo(20, 40))
    return folder


def turned_photo(path):
    """A JPEG that is stored as 40×20 pixels, and is 20×40 when it is upright."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return save(path, np.zeros((20, 40, 3), np.uint8), exif=exif)


def voc_object(name="dog", corners=(11, 6, 30, 15), more=""):
    box = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=False))
    return f"<object>{more}<name>{name}</name><bndbox>{box}</bndbox></object>"


def voc_file(path, *objects, size=(40, 20), head=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    path.write_text(f"{head}<annotation>{sides}{''.join(objects)}</annotation>")
    return path


def rows(batch, field):
    return [row.tolist() for row in batch[field]]
