"""Small videos, which pan over a photo."""

from fractions import Fraction

import av
import numpy as np

from support.inline import photo

X264 = {"g": "12", "bf": "3", "sc_threshold": "0", "b_strategy": "0"}


def write_video(path, codec="libx264", options=X264, count=50, muxer=None, times=None, rotation=None):
    scene = photo(48, 64 + 2 * count)
    with av.open(path, "w", options=muxer or {}) as container:
        container.metadata["title"] = "café"
        stream = container.add_stream(codec, 25, options=options)
        coder = stream.codec_context
        coder.width, coder.height, coder.pix_fmt = 64, 48, "yuv420p"
        if rotation:
            stream.set_display_rotation(*rotation)
        for at in range(count):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(scene[:, 2 * at : 2 * at + 64]), "rgb24")
            frame.pts, frame.time_base = times[at] if times else at, Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
