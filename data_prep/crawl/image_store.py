"""The image files of a crawl, named by content digest. Near-duplicates share one file."""

import functools
import os
import pathlib
import re

from data_prep.crawl.image_processing import ProcessedImage
from data_prep.crawl.journal import DownloadOutcome, Journal, StoredImage
from data_prep.crawl.sources.base import SearchHit
from data_prep.imaging.perceptual_hash import NearDuplicateIndex

PLACEHOLDER_REASON = "placeholder image"
STAGING_DIRECTORY = ".incoming"
_PLACEHOLDER_URL_COUNT = 5  # Identical bytes at this many URLs are an error image, such as "unavailable".


@functools.lru_cache(maxsize=256)
def sanitize_directory_name(class_name: str) -> str:
    """Returns a form of `class_name` that is a valid directory name on every platform."""
    return re.sub(r"\W+", "_", class_name.casefold()).strip("_")[:48] or "_"


class ImageStore:
    """Writes a file to the staging directory, records it in the journal, and then renames it.

    A file that is in the journal but not on disk was therefore deleted or moved by the user, and is
    never downloaded again. File names are relative to the crawl directory.
    """

    def __init__(self, directory: pathlib.Path, journal: Journal) -> None:
        self._directory = str(directory)
        self._journal = journal
        self._duplicate_index = NearDuplicateIndex(journal.iterate_perceptual_hashes())
        (directory / STAGING_DIRECTORY).mkdir(exist_ok=True)
        for path in list((directory / STAGING_DIRECTORY).iterdir()):
            file_name = path.name.replace("+", "/")
            if journal.get_image(file_name):
                self._commit_staged_file(file_name)
            else:
                path.unlink()

    def get_path(self, file_name: str) -> str:
        return os.path.join(self._directory, file_name)

    def has_file(self, file_name: str) -> bool:
        return os.path.exists(self.get_path(file_name))

    def add_image(self, url: str, hit: SearchHit, image: ProcessedImage, class_name: str) -> DownloadOutcome:
        """Records the outcome of `url`, and stores `image` unless a near-duplicate is stored already."""
        file_name = self._duplicate_index.find_duplicate(image.perceptual_hash)
        new_image = None
        if file_name is None:
            file_name = f"{sanitize_directory_name(class_name)}/{image.content_digest}.{image.suffix}"
            new_image = StoredImage(file_name, image.perceptual_hash, *image.shape, hit)
            with open(self._get_staging_path(file_name), "wb") as file:
                file.write(image.data)
        outcome = DownloadOutcome(file_name, content_digest=image.content_digest)
        self._journal.record_outcome(url, outcome, new_image)
        if new_image:
            self._duplicate_index.add(image.perceptual_hash, file_name)
            self._commit_staged_file(file_name)
        elif self._journal.count_urls_with_digest(image.content_digest) >= _PLACEHOLDER_URL_COUNT:
            self.remove_image(file_name, PLACEHOLDER_REASON)
            return DownloadOutcome(rejection_reason=PLACEHOLDER_REASON)
        return outcome

    def remove_image(self, file_name: str, rejection_reason: str) -> None:
        pathlib.Path(self.get_path(file_name)).unlink(missing_ok=True)
        self._journal.invalidate_file(file_name, rejection_reason)

    def register_moved_files(self) -> list[str]:
        """Adds the files that the user moved to another class directory to the journal, and returns them."""
        missing_images = {
            os.path.basename(image.file_name): image
            for image in self._journal.iterate_images()
            if not self.has_file(image.file_name)
        }
        moved_names = []
        for path in sorted(pathlib.Path(self._directory).glob("[!.]*/*")) if missing_images else ():
            if path.name in missing_images:
                moved_names.append(f"{path.parent.name}/{path.name}")
                self._journal.add_image(missing_images[path.name]._replace(file_name=moved_names[-1]))
        return moved_names

    def _get_staging_path(self, file_name: str) -> str:
        return os.path.join(self._directory, STAGING_DIRECTORY, file_name.replace("/", "+"))

    def _commit_staged_file(self, file_name: str) -> None:
        path = self.get_path(file_name)
        if not os.path.isdir(os.path.dirname(path)):
            os.mkdir(os.path.dirname(path))
        os.replace(self._get_staging_path(file_name), path)
