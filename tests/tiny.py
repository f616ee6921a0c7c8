"""Small components and configs for tests. Configs name the components as plugins: `tests.tiny:NAME`."""

import io
import os
import pathlib
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from webseg_jax import load_config
from webseg_jax.models.backbones import Backbone
from webseg_jax.models.heads import Head
from webseg_jax.models.layers import ConvNorm
from webseg_jax.objectives.segmentation import segmentation_objective

ROOT = pathlib.Path(__file__).parent.parent


class TinyConvNet(nn.Module):
    sync: bool

    @nn.compact
    def __call__(self, x, training=None):
        for stride in (2, 2, 2):
            x = nn.relu(ConvNorm(16, 3, stride, sync=self.sync)(x, training))
        return {"map": x}


def backbone(settings):
    return Backbone(TinyConvNet(settings.norm == "sync"), multiple=8)


class ColourLogitsHead(Head):
    """Predicts class 1, 2 or 3 where the image is red, green or blue, and background elsewhere."""

    @nn.compact
    def __call__(self, features, training):
        rgb = features["guide"] + self.param("bias", nn.initializers.zeros, (3,))
        return {"logits": jnp.concatenate([jnp.full_like(rgb[..., :1], 128), rgb], -1) / 8}


def nan_objective(network, variables, batch, keys):
    """Returns a NaN loss once the classifier's bias has been updated."""
    result = segmentation_objective(network, variables, batch, keys)
    is_updated = jnp.abs(variables["params"]["head"]["classifier"]["bias"]).max() > 0.01
    total, count = result.losses["pixel"]
    return result._replace(losses={"pixel": (total * jnp.where(is_updated, jnp.nan, 1), count)})


def make_config(name="fast", **overrides):
    """Returns a built-in config with the tiny backbone. `a__b=1` overrides `a.b`."""
    return load_config(name, make_overrides(name, **overrides))


def make_overrides(name="fast", **overrides):
    defaults = {
        "backbone.name": "tests.tiny:backbone",
        "input.size": 48,
        "input.mask_scale": 1,
        "inference.size": 48,
        "crawl.explicit_filter": False,
    }
    if name.startswith("fast"):
        defaults |= {"prior.enabled": False, "self_training.trim_edges": False}
    defaults |= {"train.steps": 6, "train.epochs": 0.0, "train.batch_size": 6, "head.width": 8}
    return defaults | {key.replace("__", "."): value for key, value in overrides.items()}


def make_incremental_config(task, backbone="dinov2", **overrides):
    defaults = {"backbone.name": "tests.tiny:backbone", "inference.size": 48, "replay.memory": 6}
    defaults |= {"crawl.explicit_filter": False}
    for section in ("first", "later", "discriminator"):
        defaults |= {f"{section}.input.size": 48, f"{section}.train.steps": 4, f"{section}.train.epochs": 0.0}
        defaults |= {f"{section}.train.batch_size": 6}
    defaults |= {
        "discriminator.backbone.name": "tests.tiny:backbone",
        "discriminator.selection.eval_interval_steps": 2,
    }
    defaults |= {
        "first.head.width": 8,
        "first.input.mask_scale": 1,
        "later.localizer": (8, 3),
        "engine.log_every": 1,
    }
    return load_config(f"incremental:{task},{backbone}", defaults | overrides)


def make_flags(**overrides):
    return [f"--config.{key}={value}" for key, value in make_overrides(**overrides).items()]


def start_cli_process(*arguments, **options):
    """Starts `webseg` in a subprocess."""
    command = [sys.executable, "-m", "webseg_jax", *map(str, arguments)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ, text=True, **options)


def save_image(path, image, **options):
    """Writes an array or a Pillow image with Pillow, so that the file has no webseg signature."""
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)
    return path


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


def make_random_image(seed, shape=(12, 16, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def relative_error(actual, expected):
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_trees_close(actual, expected, **tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, **tolerance), actual, expected)
