import io
import tarfile

from PIL import Image


def encoded(image, format="PNG"):
    Image.fromarray(image).save(file := io.BytesIO(), format)
    return file.getvalue()


def write_tar(path, members, mode="w"):
    """`members` are names with their bytes, as a dict or as pairs."""
    with tarfile.open(path, mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path
