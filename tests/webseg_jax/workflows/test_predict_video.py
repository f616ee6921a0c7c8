import csv
import io
import itertools
import pathlib
import weakref
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import webseg_jax
from data_prep.errors import UserError
from data_prep.execution import parallel
from data_prep.imaging import masks, video
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, build_colour_model
from webseg_jax.cli import main
from webseg_jax.engine import batching

FRAME_MASKS = [np.roll(BLOCK_MASK, 20 * index, 1) for index in range(3)]


@pytest.fixture
def model():
    return build_colour_model()


def save_video(path, frame_masks=FRAME_MASKS, rate=25, timestamps=None, rotation=(), aspect_ratio=1):
    """Writes the colours of `frame_masks` without loss. `timestamps` are in frames."""
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", rate, {"qp": "0", "preset": "ultrafast"})
        context = stream.codec_context
        context.height, context.width = frame_masks[0].shape
        context.pix_fmt = "rgb24"
        context.sample_aspect_ratio = Fraction(aspect_ratio)
        if rotation:
            stream.set_display_rotation(*rotation)
        for mask, timestamp in zip(frame_masks, timestamps or itertools.count(), strict=False):
            frame = av.VideoFrame.from_ndarray(CLASS_COLOURS[mask], "rgb24")
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def read_with_opencv(path):
    """Returns the RGB frames as OpenCV's own copy of FFmpeg shows them, and the frame rate."""
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return frames, capture.get(cv2.CAP_PROP_FPS)


def read_frame_masks(directory):
    return [np.asarray(Image.open(path)) for path in sorted(directory.glob("*.png"))]


def test_command_writes_masks_table_and_overlay_video(model, tmp_directory, capsys):
    odd_masks = [mask[:79, :119] for mask in FRAME_MASKS]
    path = save_video(tmp_directory / "clip.MOV", odd_masks, Fraction(30000, 1001))
    image_path = tiny.save_image(tmp_directory / "clip.png", CLASS_COLOURS[BLOCK_MASK])
    model.save(tmp_directory / "model")
    output_directory = tmp_directory / "out"
    arguments = [tmp_directory / "model", path, image_path, "--out", output_directory]
    assert main(["predict", *map(str, arguments), "--overlay", "--allow-code"]) == 0
    assert "wrote 4 masks" in capsys.readouterr().out
    expected_masks = model.predict([CLASS_COLOURS[mask] for mask in odd_masks])
    np.testing.assert_array_equal(read_frame_masks(output_directory / "clip.masks"), expected_masks)

    table = (output_directory / "clip.masks/predictions.csv").read_bytes().decode("utf-8-sig")
    rows = [row for row in csv.DictReader(io.StringIO(table)) if row["class"] == "red"]
    assert [(row["frame"], row["seconds"]) for row in rows] == [
        ("0", "0.0"),
        ("1", "0.0334"),
        ("2", "0.0667"),
    ]
    assert [int(row["pixels"]) for row in rows] == [(mask == 1).sum() for mask in expected_masks]
    total_row = f"clip.MOV,clip.masks,red,{np.equal(expected_masks, 1).sum()},"
    assert total_row.encode() in (output_directory / "predictions.csv").read_bytes()

    overlay_path = output_directory / "clip.overlay.mp4"
    frames, frame_rate = read_with_opencv(overlay_path)
    assert frame_rate == pytest.approx(30000 / 1001)
    for frame, colours, mask in zip(frames, odd_masks, expected_masks, strict=True):
        assert frame.shape == (80, 120, 3)
        expected = masks.draw_overlay(CLASS_COLOURS[colours], mask)
        assert np.quantile(np.abs(frame[:79, :119] - expected.astype(int)), 0.75) < 6
    with av.open(str(overlay_path)) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
    assert overlay_path.read_bytes().index(b"moov") < overlay_path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_iterate_frames_rotates_as_opencv_does(tmp_directory, degrees):
    path = save_video(tmp_directory / "clip.mp4", rotation=(degrees,))
    actual = [frame.pixels for frame in video.iterate_frames(path)]
    np.testing.assert_array_equal(actual, read_with_opencv(path)[0])
    np.testing.assert_array_equal(actual[0], np.rot90(CLASS_COLOURS[BLOCK_MASK], degrees // 90))


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_iterate_frames_mirrors_after_rotation(tmp_directory, degrees):
    path = save_video(tmp_directory / "clip.mp4", rotation=(degrees, True))
    expected = np.rot90(CLASS_COLOURS[BLOCK_MASK], degrees // 90)[:, ::-1]
    np.testing.assert_array_equal(next(video.iterate_frames(path)).pixels, expected)


def test_overlay_is_upright_and_keeps_variable_timing_and_pixel_aspect_ratio(model, tmp_directory):
    path = save_video(tmp_directory / "clip.mp4", timestamps=[0, 1, 7], rotation=(90,), aspect_ratio=2)
    webseg_jax.predict(model, path, tmp_directory, overlay=True)
    with av.open(str(tmp_directory / "clip.overlay.mp4")) as container:
        stream = container.streams.video[0]
        assert float(stream.sample_aspect_ratio) == 0.5
        assert container.duration / av.time_base == pytest.approx(8 / 25)
        frames = list(container.decode(stream))
        assert [frame.time for frame in frames] == pytest.approx([0, 1 / 25, 7 / 25])
        assert {(frame.height, frame.width, frame.rotation) for frame in frames} == {(120, 80, 0)}


def test_frames_in_memory_do_not_accumulate(model, tmp_directory, monkeypatch):
    monkeypatch.setattr(batching, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(parallel, "get_cpu_count", lambda: 2)
    live_frames = weakref.WeakSet()
    live_counts = []
    iterate_frames = video.iterate_frames

    def track_frames(path):
        for frame in iterate_frames(path):
            live_frames.add(frame)
            live_counts.append(len(live_frames))
            yield frame

    monkeypatch.setattr(video, "iterate_frames", track_frames)
    path = save_video(tmp_directory / "clip.mkv", FRAME_MASKS * 20)
    assert webseg_jax.predict(model, path, tmp_directory, overlay=True).frame_counts == {str(path): 60}
    assert max(live_counts) < 30  # The queues of the pipeline hold about 12.


def test_existing_outputs_are_replaced_renamed_superseded_or_refused(model, tmp_directory):
    output_directory = tmp_directory / "out"
    path = save_video(tmp_directory / "1/clip.mp4")
    first_result = webseg_jax.predict(model, path, output_directory, overlay=True)
    assert webseg_jax.predict(model, path, output_directory, overlay=True) == first_result
    assert first_result.masks == {str(path): str(output_directory / "clip.masks")}

    other_path = save_video(tmp_directory / "2/clip.mp4", FRAME_MASKS[:2])
    assert webseg_jax.predict(model, other_path, output_directory).renamed == [str(other_path)]
    assert len(read_frame_masks(output_directory / "clip.masks")) == 3

    save_video(path, FRAME_MASKS[:1])
    # Three masks, the table and the overlay.
    assert len(webseg_jax.predict(model, path, output_directory).superseded) == 5
    assert len(read_frame_masks(output_directory / "clip.masks")) == 1

    (output_directory / "clip.overlay.mp4").write_bytes(b"the user's file")
    with pytest.raises(UserError, match=r"clip\.overlay\.mp4 exists, and webseg did not write it"):
        webseg_jax.predict(model, path, output_directory, overlay=True)


def test_unreadable_videos_are_reported_and_others_are_written(model, tmp_directory):
    path = save_video(tmp_directory / "valid.mp4")
    contents = {
        "empty.mp4": b"",
        "truncated.mp4": path.read_bytes()[:300],
        "playlist.mp4": b"ffconcat version 1.0\nfile valid.mp4\n",
    }
    for name, data in contents.items():
        (tmp_directory / name).write_bytes(data)
    inputs = [*(tmp_directory / name for name in contents), path]
    result = webseg_jax.predict(model, inputs, tmp_directory / "out", overlay=True)
    assert list(result.masks) == [str(path)]
    for name, message in zip(contents, result.unreadable, strict=True):
        assert f"{name} is damaged or not a video" in message
    assert [path.name for path in tmp_directory.glob("out/*.mp4")] == ["valid.overlay.mp4"]


@pytest.mark.parametrize(
    ("output_name", "options", "message"),
    [
        ("out", {"format": "coco"}, "takes no video"),
        ("out.mp4", {}, "set --out to a directory"),
        ("out", {"threshold": 70}, "threshold must be"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(
    model, tmp_directory, output_name, options, message
):
    path = save_video(tmp_directory / "clip.mp4")
    with pytest.raises(UserError, match=message):
        webseg_jax.predict(model, path, tmp_directory / output_name, **options)
    assert not (tmp_directory / output_name).exists()
