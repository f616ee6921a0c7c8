"""`clean`: frees disk space. It deletes only files that webseg created and can recompute."""

import contextlib
import fnmatch
from typing import Any

from etils import epath

from data_prep.errors import require
from data_prep.storage import files, locks, object_store
from data_prep.storage.ownership import OutputKind, get_output_kind
from webseg_jax import paths
from webseg_jax.config import load_config

_COMPILATION_CACHE_PATTERN = "*-cache"


def clean(workdir: epath.PathLike | None = None) -> int:
    """Empties the caches, and deletes the superseded stages of `workdir`. Returns the bytes freed."""
    caches: list[tuple[epath.PathLike | None, str]] = [
        (files.get_optional_cache_directory("features"), paths.FEATURE_FILE_PATTERN),
        (files.get_optional_cache_directory("compiled"), _COMPILATION_CACHE_PATTERN),
    ]
    freed_bytes = 0
    if workdir is not None:
        workdir = files.resolve_path(workdir)
        run_directories = _list_run_directories(workdir)
        for directory in run_directories:
            cache_directory = load_config(directory / paths.CONFIG_FILE).engine.cache_dir
            caches.append((cache_directory or workdir / paths.FEATURES_DIRECTORY, paths.FEATURE_FILE_PATTERN))
        with contextlib.ExitStack() as stack:
            for directory in run_directories:
                stack.enter_context(locks.lock_directory(directory))
            freed_bytes += _delete_superseded_stages(workdir, run_directories)
    for cache_directory, pattern in caches:
        if cache_directory is not None:
            freed_bytes += _delete_matching_files(files.resolve_path(cache_directory), pattern)
    return freed_bytes


def _list_run_directories(workdir: epath.Path) -> list[epath.Path]:
    """Returns `workdir` itself, or the directory of each point if it belongs to a sweep."""
    points_directory = workdir / paths.SWEEP_POINTS_DIRECTORY
    candidates = []
    if get_output_kind(workdir) in (OutputKind.RUN, OutputKind.SWEEP):
        candidates = [
            workdir,
            *(points_directory / name for name in object_store.list_directory(points_directory)),
        ]
    run_directories = [directory for directory in candidates if (directory / paths.CONFIG_FILE).exists()]
    require(
        bool(run_directories), f"{workdir} is not a work directory; give the --workdir of a run, or nothing"
    )
    return run_directories


def _delete_superseded_stages(workdir: epath.Path, run_directories: list[epath.Path]) -> int:
    results_paths = [directory / paths.RESULTS_FILE for directory in run_directories]
    runs: list[dict[str, Any]] = [files.read_json(path) if path.exists() else {} for path in results_paths]
    if not all(results.get("finished") for results in runs):
        return 0  # An unfinished run may need any stage.
    current_stages = {stage["folder"] for results in runs for stage in results["stages"]}
    freed_bytes = 0
    for name in object_store.list_directory(workdir / paths.STAGES_DIRECTORY):
        relative_path = f"{paths.STAGES_DIRECTORY}/{name}"
        if relative_path not in current_stages and paths.STAGE_DIRECTORY_PATTERN.fullmatch(name):
            directory = workdir / relative_path
            freed_bytes += sum(object_store.list_file_sizes(directory).values())
            locks.verify_locks(directory)
            # The marker goes first, so that a partly deleted stage is never complete.
            (directory / paths.COMPLETION_MARKER_FILE).unlink(missing_ok=True)
            directory.rmtree()
    return freed_bytes


def _delete_matching_files(directory: epath.Path, pattern: str) -> int:
    freed_bytes = 0
    for name, size in object_store.list_file_sizes(directory).items():
        if fnmatch.fnmatch(name, pattern):
            (directory / name).unlink(missing_ok=True)
            freed_bytes += size
    return freed_bytes
