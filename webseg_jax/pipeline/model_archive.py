"""Keeps a work directory's model loadable when a run replaces it."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from data_prep.errors import UserError
from data_prep.execution.progress import logger
from data_prep.storage import files, locks, object_store
from webseg_jax import paths
from webseg_jax.segmenter import METADATA_FILE

_RUN_RECORD_FILES = (paths.CONFIG_FILE, paths.VERSIONS_FILE, paths.RESULTS_FILE, paths.REPORT_FILE)


@dataclasses.dataclass(frozen=True)
class ExistingModel:
    """The model that a work directory holds before a run, with the records that the run overwrites."""

    workdir: epath.Path
    classes: list[str]
    digest: str
    record_files: dict[str, bytes]

    @classmethod
    def from_workdir(cls, workdir: epath.Path) -> "ExistingModel | None":
        """Returns None if `workdir` has no model, or one whose metadata is unreadable."""
        try:
            metadata = files.read_json(workdir / paths.MODEL_DIRECTORY / METADATA_FILE)
            classes = list(metadata["classes"])
            digest = metadata["digest"]
        except (FileNotFoundError, UserError, KeyError, TypeError):
            return None
        names = [paths.TRAINING_HASHES_FILE, *(_RUN_RECORD_FILES if _is_run_finished(workdir) else ())]
        record_files = {name: (workdir / name).read_bytes() for name in names if (workdir / name).exists()}
        return cls(workdir, classes, digest, record_files)

    def has_classes(self, classes: Sequence[str]) -> bool:
        return self.classes == list(classes)

    def move_to_archive(self) -> str:
        """Moves the model and its records to a directory in `earlier-models`, and returns the relative path.

        The directory is named by the model's content, so repeating an interrupted move is safe.
        """
        relative_path = f"{paths.EARLIER_MODELS_DIRECTORY}/{files.hash_json(self.classes, self.digest)[:12]}"
        archive_directory = self.workdir / relative_path
        model_directory = self.workdir / paths.MODEL_DIRECTORY
        # The metadata file is written last and deleted first, as it marks a complete model.
        names = sorted(object_store.list_file_sizes(model_directory), key=lambda name: name == METADATA_FILE)
        for name, data in self.record_files.items():
            files.write_bytes(archive_directory / name, data, durable=True)
        for name in names:
            data = (model_directory / name).read_bytes()
            files.write_bytes(archive_directory / paths.MODEL_DIRECTORY / name, data, durable=True)
        locks.verify_locks(self.workdir)
        (model_directory / METADATA_FILE).unlink()
        model_directory.rmtree()
        for name in (paths.TRAINING_HASHES_FILE, paths.REPORT_FILE):
            (self.workdir / name).unlink(missing_ok=True)
        logger.warning(f"the earlier model of {self.workdir} has moved to {archive_directory}")
        return relative_path


def _is_run_finished(workdir: epath.Path) -> bool:
    try:
        return bool(files.read_json(workdir / paths.RESULTS_FILE)["finished"])
    except (FileNotFoundError, UserError, KeyError, TypeError):
        return False
