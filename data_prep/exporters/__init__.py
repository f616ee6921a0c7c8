"""Writers of datasets and predicted masks. `MASK_LAYOUTS` lists the values of `predict --format`."""

from data_prep.exporters.coco import CocoLayout
from data_prep.exporters.png import PngLayout
from data_prep.exporters.voc import VocLayout
from data_prep.exporters.yolo import YoloLayout

MASK_LAYOUTS: dict[str, type[PngLayout]] = {
    "model": PngLayout,
    "voc": VocLayout,
    "coco": CocoLayout,
    "yolo": YoloLayout,
}
