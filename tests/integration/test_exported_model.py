import subprocess
import sys

import numpy as np

import webseg_jax
from data_prep.imaging import images
from tests import tiny
from tests.support.colour_model import build_colour_model
from webseg_jax.cli import main

STANDALONE_SCRIPT = """
import pathlib, sys
import jax, numpy as np
for path in map(pathlib.Path, sys.argv[1:]):
    predict_mask = jax.export.deserialize(bytearray(path.read_bytes())).call
    np.savez(path.stem, **{name: predict_mask(image) for name, image in np.load("images.npz").items()})
assert not any("webseg" in name or "flax" in name for name in sys.modules)
"""


def test_exported_model_matches_predict_without_webseg(tmp_directory, monkeypatch):
    models = {"square": build_colour_model()}
    models["aspect"] = models["square"].with_inference(keep_aspect=True, flip=True)
    for name, model in models.items():
        model.save(tmp_directory / name)
    monkeypatch.setenv("HOME", str(tmp_directory))
    assert main(["export", "~/square", "--allow-code", "--out", "~/square.jax"]) == 0
    webseg_jax.export("~/aspect", "~/aspect.bin", allow_code=True)

    inputs = {
        str(height): images.resize_image(tiny.make_random_image(height, (5, 7, 3)), (height, 300))
        for height in (100, 410)
    }
    np.savez(tmp_directory / "images.npz", **inputs)
    subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT, "square.jax", "aspect.bin"], cwd=tmp_directory, check=True
    )
    for name, model in models.items():
        masks = np.load(tmp_directory / f"{name}.npz")
        for key, image in inputs.items():
            assert (masks[key] == model.predict(image)).mean() > 0.995
            assert len(np.unique(masks[key])) > 2
