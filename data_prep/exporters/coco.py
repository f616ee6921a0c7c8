"""The COCO layout, with the paths of CVAT's "COCO 1.0" archives."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_prep.exporters.class_areas import IndexEntry
from data_prep.exporters.image_dataset import ImageDatasetLayout
from data_prep.imaging import masks


class CocoLayout(ImageDatasetLayout):
    """Writes one annotation for each class in an image. Its run lengths reproduce the mask exactly.

    A category's id is its mask value, so background has no category.
    """

    image_directory = "images/default"
    annotation_file = "annotations/instances_default.json"

    def encode_annotations(self, mask: np.ndarray) -> dict[str, Any]:
        from pycocotools import mask as coco_mask

        column_major_mask = np.asfortranarray(mask)
        regions = []
        for class_index in np.flatnonzero(masks.count_pixels_per_class(mask)).tolist():
            if class_index:
                encoded = coco_mask.encode((column_major_mask == class_index).view(np.uint8))
                box = coco_mask.toBbox(encoded).tolist()
                regions.append(
                    {"category_id": class_index, "counts": encoded["counts"].decode(), "bbox": box}
                )
        return {"size": list(mask.shape), "regions": regions}

    def encode_annotation_file(self, entries: Sequence[IndexEntry]) -> bytes:
        image_rows = []
        annotations: list[dict[str, Any]] = []
        for image_id, entry in enumerate(entries, start=1):
            height, width = entry.annotations["size"]
            file_name = os.path.basename(entry.output_path)
            image_rows.append({"id": image_id, "file_name": file_name, "height": height, "width": width})
            foreground_areas = [area for area in entry.areas if area.class_index]
            for region, area in zip(entry.annotations["regions"], foreground_areas, strict=True):
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": image_id,
                        "category_id": region["category_id"],
                        "segmentation": {"size": [height, width], "counts": region["counts"]},
                        "area": area.pixel_count,
                        "bbox": region["bbox"],
                        "iscrowd": 0,  # As in COCO-Stuff. Trainers ignore crowd regions.
                        "score": area.confidence,
                    }
                )
        content = {
            "info": {"description": "Predictions of webseg"},
            "licenses": [],
            "categories": [
                {"id": index, "name": name, "supercategory": ""}
                for index, name in enumerate(self.classes)
                if index
            ],
            "images": image_rows,
            "annotations": annotations,
        }
        return json.dumps(content).encode() + b"\n"
