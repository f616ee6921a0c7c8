"""Generated inputs for whole-process benchmarks: random weights and tagged JPEG files."""

import numpy as np
import simplejpeg
from etils import epath

from data_prep.datasets import synthetic
from data_prep.execution.parallel import thread_map
from data_prep.importers import voc
from data_prep.storage import files

IMAGE_SHAPES = ((375, 500), (500, 333), (480, 640), (240, 320), (500, 500), (281, 500))
_SCENE_COUNT = 16 * len(IMAGE_SHAPES)
_LIKELY_CLASS_COUNT = 5  # As in most real images.


def write_workload(directory: epath.Path, image_count: int, input_size: int = 448) -> None:
    """Writes the backbone `dinov2/`, a `model/` on it, and `images/` with a `labels.csv`."""
    _write_images(directory / "images", image_count)
    _write_model(directory, input_size)


def _write_images(directory: epath.Path, image_count: int) -> None:
    """Images are cyclic shifts of a few scenes, with noise that gives them the file size of real images."""

    def render_scene(index: int) -> np.ndarray:
        rng = np.random.default_rng(index)
        shape = IMAGE_SHAPES[index % len(IMAGE_SHAPES)]
        pixels, _ = synthetic.render_scene(rng, list(rng.choice(synthetic.CLASSES[1:], 2)), shape)
        return (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)

    scenes = list(thread_map(render_scene, range(min(image_count, _SCENE_COUNT))))

    def write_image(index: int) -> tuple[str, str]:
        shift, scene_index = divmod(index, len(scenes))
        pixels = np.roll(scenes[scene_index], 7 * shift, axis=1)
        name = f"{index:05d}.jpg"
        files.write_bytes(directory / name, simplejpeg.encode_jpeg(pixels, 90, colorsubsampling="420"))
        return name, voc.CLASSES[1 + index % (len(voc.CLASSES) - 1)]

    files.write_csv(
        directory / "labels.csv", [("image", "labels"), *thread_map(write_image, range(image_count))]
    )


def _write_model(directory: epath.Path, input_size: int) -> None:
    # Deferred, so that the processes that only start other processes import neither JAX nor PyTorch.
    import jax

    from benchmarks.torch_models import create_random_dinov2
    from webseg_jax.models import pretrained
    from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
    from webseg_jax.segmenter import Segmenter
    from webseg_jax.settings import BackboneSettings, HeadSettings, InferenceSettings

    create_random_dinov2().save_pretrained(directory / "dinov2")
    weights = pretrained.load_backbone_weights(BackboneSettings(weights=str(directory / "dinov2")))
    head = HeadSettings()
    inference = InferenceSettings(size=input_size, crf=True)
    network = SegmentationNetwork(weights.settings, head, len(voc.CLASSES))
    variables = jax.device_get(
        merge_variables(weights.variables, initialize_head(network, inference.size, 0))
    )
    classifier = variables["params"]["head"]["classifier"]
    classifier["kernel"] = (
        np.random.default_rng(0).normal(0, 0.15, classifier["kernel"].shape).astype(np.float32)
    )
    classifier["bias"] = np.where(np.arange(len(voc.CLASSES)) < _LIKELY_CLASS_COUNT, 0, -30).astype(
        np.float32
    )
    Segmenter.from_variables(voc.CLASSES, weights, head, inference, variables).save(directory / "model")
