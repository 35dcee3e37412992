"""Video files from real encoders, in which each frame shows its own number."""

from fractions import Fraction

import av
import numpy as np

BITS = 8


def numbered(number, width=96, height=64):
    """A frame whose upper half has a stripe for each bit of the number, and whose lower left corner is red."""
    frame = np.full((height, width, 3), 128, np.uint8)
    bits = (number >> (np.arange(width) * BITS // width)) & 1
    frame[: height // 2] = (255 * bits)[:, None]
    frame[height // 2 :, : width // 2] = (255, 0, 0)
    return frame


def number_of(frame):
    height, width = frame.shape[:2]
    return sum(int(frame[height // 4, (2 * bit + 1) * width // (2 * BITS), 1] > 128) << bit for bit in range(BITS))


def write_video(
    path, frames, *, fps=10, codec="libx264", pixels="yuv420p", times=None, audio=0, turn=None, muxer=None, encoder=None
):
    """`frames` may be a count of numbered ones. `times` are in milliseconds, and `audio` is a length in seconds."""
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer or {}) as container:
        sound = container.add_stream("libopus" if path.suffix == ".webm" else "aac", rate=48000) if audio else None
        stream = container.add_stream(codec, rate=fps, options={"g": "12"} | (encoder or {}))
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixels
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(*turn)
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), format="rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            samples = np.sin(np.arange(int(48000 * audio), dtype=np.float32) / 9)[None]
            frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="mono")
            frame.sample_rate = 48000
            frame.pts = 0
            container.mux([*sound.encode(frame), *sound.encode()])
    return path
