"""`demo`: trains the default recipe on synthetic images."""

from typing import Any

from etils import epath

from data_prep.datasets import synthetic
from data_prep.errors import require
from data_prep.storage import files
from webseg_jax.config import load_config
from webseg_jax.paths import MODEL_DIRECTORY
from webseg_jax.pipeline.workdir import claim_workdir
from webseg_jax.workflows.learn import learn


def demo(workdir: epath.PathLike = "runs/demo") -> dict[str, Any]:
    """Generates noisy search results and validation images in `workdir`/world, and runs `fast` on them."""
    workdir = files.resolve_path(workdir)
    data_directory = workdir / "world"
    require(
        data_directory.exists() or not (workdir / MODEL_DIRECTORY).exists(),
        f"{workdir} holds another run's model; set --workdir to a new directory",
    )
    claim_workdir(workdir)
    synthetic.write_noisy_web_dataset(data_directory / "web", images_per_class=50)
    synthetic.write_segmentation_dataset(data_directory / "val", image_count=40)
    # The drawn shapes need few steps, and no image-text model, which is a 600 MB download.
    config = load_config("fast", {"prior.enabled": False, "train.steps": 100})
    source = f"folder:{data_directory / 'web'}"
    return learn(workdir=workdir, sources=source, val=data_directory / "val", config=config)
