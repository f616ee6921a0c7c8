"""The default mask layout: one directory of indexed PNGs with the model's class indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from data_prep.exporters.class_areas import IndexEntry
from data_prep.imaging.transforms import LazyImage
from data_prep.storage.ownership import OutputKind, check_output_directory

CLASS_LIST_FILE = "classes.txt"


class PngLayout:
    """Defines where masks are written and what their values mean. Other layouts are subclasses.

    `dataset_spec` is the first input of the prediction, from which a layout may derive directory names.
    """

    # Whether a mask may take another file name if its own holds the mask of a different image.
    allows_renaming = True
    annotation_file = ""  # The relative path of the file that annotates all images, if there is one.

    def __init__(self, root: epath.Path, model_classes: tuple[str, ...], dataset_spec: str) -> None:
        self.root = root
        self.classes = model_classes  # The class of each value in the written masks.
        self.mask_directories = [root]  # Each receives every mask.
        self.overlay_directory = root
        self.dataset_directories: list[epath.Path] = []  # The parents of `list_dataset_paths`.

    def prepare_directory(self) -> None:
        """Runs on the main process before any mask is written."""
        # The directory is not claimed, because it may be the user's image directory.
        check_output_directory(self.root, OutputKind.PREDICTIONS)

    def build_class_files(self) -> dict[str, str]:
        """Returns the text of each file that lists the classes, by its relative path."""
        return {CLASS_LIST_FILE: format_class_list(self.classes)}

    def parse_class_file(self, name: str, text: str) -> object:
        """Returns the part of the class file `name` that defines the classes."""
        return text.strip().splitlines()

    def list_dataset_paths(self, name: str) -> list[epath.Path]:
        """Returns every path that `encode_dataset_files` may return for `name`."""
        return []

    def encode_dataset_files(self, image: LazyImage, mask: np.ndarray, name: str) -> dict[epath.Path, bytes]:
        """Returns the files of one image other than its masks and its overlay."""
        return {}

    def encode_annotations(self, mask: np.ndarray) -> dict[str, Any]:
        """Returns the JSON values that `encode_annotation_file` needs for one mask."""
        return {}

    def encode_annotation_file(self, entries: Sequence[IndexEntry]) -> bytes:
        """Returns the content of `annotation_file` for all images in the directory."""
        return b""

    def write_index(self, mask_names: Sequence[str]) -> None:
        """Runs on the main process after all masks are written. `mask_names` have no suffix."""


def format_class_list(classes: Sequence[str]) -> str:
    return "".join(f"{name}\n" for name in classes)
