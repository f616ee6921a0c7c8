"""The layout of Ultralytics' segmentation datasets."""

import numpy as np
import yaml
from etils import epath

from data_prep.exporters.image_dataset import ImageDatasetLayout
from data_prep.exporters.png import CLASS_LIST_FILE, format_class_list
from data_prep.imaging.polygons import trace_polygons
from data_prep.imaging.transforms import LazyImage

_CONFIG_COMMENT = (
    "# Ultralytics requires `val`, so it repeats the training images. Point it to held-out images for a\n"
    "# meaningful score. Delete its line before an import into CVAT, which would read every image twice.\n"
)


class YoloLayout(ImageDatasetLayout):
    """Writes one polygon for each connected region. A class id is its mask value minus 1."""

    image_directory = "images/train"

    def __init__(self, root: epath.Path, model_classes: tuple[str, ...], dataset_spec: str) -> None:
        super().__init__(root, model_classes, dataset_spec)
        self._label_directory = root / "labels" / "train"
        self.dataset_directories.append(self._label_directory)

    def build_class_files(self) -> dict[str, str]:
        names = self.classes[1:]
        # Without `path`, Ultralytics resolves the splits against the directory of this file.
        config = {"train": self.image_directory, "val": self.image_directory, "names": dict(enumerate(names))}
        return {
            "data.yaml": _CONFIG_COMMENT + yaml.safe_dump(config, sort_keys=False, allow_unicode=True),
            CLASS_LIST_FILE: format_class_list(names),
        }

    def parse_class_file(self, name: str, text: str) -> object:
        """The user may change the splits of `data.yaml`."""
        if name == CLASS_LIST_FILE:
            return super().parse_class_file(name, text)
        try:
            return yaml.safe_load(text)["names"]
        except (yaml.YAMLError, TypeError, KeyError):
            return None

    def list_dataset_paths(self, name: str) -> list[epath.Path]:
        return [*super().list_dataset_paths(name), self._label_directory / f"{name}.txt"]

    def encode_dataset_files(self, image: LazyImage, mask: np.ndarray, name: str) -> dict[epath.Path, bytes]:
        lines = []
        for class_index, points in trace_polygons(mask):
            coordinates = (points / mask.shape[::-1]).ravel().tolist()
            lines.append(f"{class_index - 1} {' '.join(f'{value:.6f}' for value in coordinates)}\n")
        label_file = {self._label_directory / f"{name}.txt": "".join(lines).encode()}
        return super().encode_dataset_files(image, mask, name) | label_file
