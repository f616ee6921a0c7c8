"""A local working copy of a crawl in an object store, because the journal needs a local file system."""

import contextlib
import tempfile
from collections.abc import Iterator

from etils import epath

from data_prep.crawl.image_store import STAGING_DIRECTORY
from data_prep.crawl.journal import JOURNAL_FILE
from data_prep.storage import files, locks, object_store
from data_prep.storage.ownership import OWNERSHIP_MARKER_FILE

Generations = dict[str, str]  # Maps each object's relative path to its generation.


@contextlib.contextmanager
def open_local_mirror(directory: epath.Path) -> Iterator[epath.Path]:
    """Yields a local directory with the content of `directory`, and uploads the changes on exit.

    The object store is authoritative. The copy stays in the cache, and the work of a killed process is kept
    only if no other process has written the crawl since. The caller must hold the lock on `directory`.
    A local `directory` is yielded as it is.
    """
    if not object_store.is_remote(directory):
        yield directory
        return
    with contextlib.ExitStack() as stack:
        root = files.get_optional_cache_directory("crawls") or stack.enter_context(
            tempfile.TemporaryDirectory()
        )
        mirror = epath.Path(root) / files.hash_json(str(directory))
        state_path = mirror.with_suffix(".json")  # The generations at the last synchronization.
        generations = _download_changes(directory, mirror, state_path)
        try:
            yield mirror
        finally:
            _upload_changes(mirror, directory, generations)
            files.write_json(state_path, _list_generations(directory))


def _list_generations(directory: epath.Path) -> Generations:
    objects = object_store.list_objects(directory)
    return {name: metadata["generation"] for name, metadata in objects.items() if name != locks.LOCK_FILE}


def _download_changes(directory: epath.Path, mirror: epath.Path, state_path: epath.Path) -> Generations:
    generations = _list_generations(directory)
    previous = files.read_json(state_path) if state_path.exists() else {}
    # The marker has a new generation if the crawl was deleted and started again.
    is_current = all(generations.get(n) == previous.get(n) for n in (JOURNAL_FILE, OWNERSHIP_MARKER_FILE))
    mirror.mkdir(exist_ok=True)
    retained_names = set()
    for name in object_store.list_file_sizes(mirror):
        is_unchanged = generations.get(name) == previous.get(name)
        is_uploaded_image = "/" in name and name in generations
        if is_unchanged and (is_current or is_uploaded_image):
            retained_names.add(name)
        else:
            (mirror / name).unlink()
    object_store.copy_files(directory, mirror, generations.keys() - retained_names)
    files.write_json(state_path, generations)
    return generations


def _upload_changes(mirror: epath.Path, directory: epath.Path, generations: Generations) -> None:
    """Uploads images before the files that list them. An image is immutable, so it is uploaded once."""
    names = {name for name in object_store.list_file_sizes(mirror) if not name.startswith(STAGING_DIRECTORY)}
    locks.verify_locks(directory)
    object_store.copy_files(mirror, directory, [n for n in names if "/" in n and n not in generations])
    locks.verify_locks(directory)
    index_names = sorted(name for name in names if "/" not in name and name != OWNERSHIP_MARKER_FILE)
    object_store.copy_files(mirror, directory, index_names)
    for name in generations.keys() - names:
        if not (mirror / name).exists():  # The crawl has rejected this image since the download.
            (directory / name).unlink(missing_ok=True)
