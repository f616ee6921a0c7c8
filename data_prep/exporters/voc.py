"""The PASCAL VOC mask layout, for other trainers and for the VOC evaluation server."""

import os
import re
from collections.abc import Sequence

from etils import epath

from data_prep.datasets.class_names import match_classes
from data_prep.errors import require
from data_prep.exporters.png import PngLayout
from data_prep.importers import voc
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory


class VocLayout(PngLayout):
    """Writes VOC's class indices. The year and the split come from `dataset_spec`, as in `VOC2012@test`."""

    allows_renaming = False  # A file name is the image's ID.

    def __init__(self, root: epath.Path, model_classes: tuple[str, ...], dataset_spec: str) -> None:
        require(
            any(match_classes(model_classes, voc.CLASSES)),
            "the model has none of VOC's classes; omit --format voc",
        )
        super().__init__(root, voc.CLASSES, dataset_spec)
        year = match[0] if (match := re.search(r"VOC20\d\d", dataset_spec)) else "VOC2012"
        split = match[1] if (match := re.search(r"@(\w+)$", dataset_spec)) else "test"
        # The server reserves comp5 for models that were trained on VOC's data only.
        submission_directory = root / "results" / year / "Segmentation" / f"comp6_{split}_cls"
        self.mask_directories = [root / "SegmentationClass", submission_directory]
        self.overlay_directory = self.mask_directories[0]
        self._index_path = root / "ImageSets" / "Segmentation" / f"{split}.txt"

    def prepare_directory(self) -> None:
        claim_output_directory(self.root, OutputKind.PREDICTIONS)

    def write_index(self, mask_names: Sequence[str]) -> None:
        """Adds `mask_names` to the split's ID list. Existing IDs stay, because their masks do."""
        existing_ids = self._index_path.read_bytes().splitlines() if self._index_path.exists() else []
        image_ids = dict.fromkeys([*existing_ids, *map(os.fsencode, mask_names)])
        files.write_bytes(self._index_path, b"".join(image_id + b"\n" for image_id in image_ids))
