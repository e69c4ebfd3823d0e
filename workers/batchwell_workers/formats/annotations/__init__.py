"""Files that list the objects in images: COCO's JSON and Pascal VOC's XML."""
