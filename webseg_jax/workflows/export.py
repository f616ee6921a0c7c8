"""The `export` workflow: writes a model as one file that runs without webseg."""

from etils import epath

from data_prep.errors import require
from data_prep.storage import files
from webseg_jax.exporters import select_exporter
from webseg_jax.segmenter import Segmenter, load


def export(model: Segmenter | epath.PathLike, out: epath.PathLike, *, allow_code: bool = False) -> None:
    """Writes the prediction function and its weights to the new file `out`, whose suffix sets the format.

    `model` is a `Segmenter`, or a path that `load` opens with `allow_code`.
    """
    output_path = files.resolve_path(out)
    exporter = select_exporter(output_path.suffix)
    require(not output_path.exists(), f"{out} exists; remove it, or set --out to a new file name")
    files.write_bytes(output_path, exporter.serialize(load(model, allow_code)))
