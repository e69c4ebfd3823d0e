"""The names of the numbers in the masks of well-known data sets."""

import re

_VOC = """background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
pottedplant sheep sofa train tvmonitor"""
_CITYSCAPES = """unlabeled ego_vehicle rectification_border out_of_roi static dynamic ground road sidewalk parking
rail_track building wall fence guard_rail bridge tunnel pole polegroup traffic_light traffic_sign vegetation terrain sky
person rider car truck bus caravan trailer train motorcycle bicycle"""
_CITYSCAPES_TRAINED = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)


def mask_classes(path: str) -> dict[int, str]:
    """Return the classes of the mask at this path, if the path is one of Pascal VOC or of Cityscapes."""
    cityscapes = [name.replace("_", " ") for name in _CITYSCAPES.split()]
    if re.search(r"/VOC20\d\d/(.*/)?SegmentationClass(Aug)?/", path):
        return dict(enumerate(_VOC.split())) | {255: "void"}
    if re.search(r"_gt(Fine|Coarse)_labelIds\.png$", path):
        return dict(enumerate(cityscapes))
    if re.search(r"_gt(Fine|Coarse)_labelTrainIds\.png$", path):
        return dict(enumerate(cityscapes[id] for id in _CITYSCAPES_TRAINED)) | {255: "void"}
    return {}
