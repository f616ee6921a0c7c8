"""Captions that accompany a dataset: `captions.jsonl`, or COCO's caption files."""

import os

from etils import epath

from data_prep.errors import wrap_parse_errors
from data_prep.importers.coco import read_coco_captions
from data_prep.storage import files

CAPTIONS_FILE = "captions.jsonl"


def read_captions(path: epath.Path) -> dict[str, str]:
    """Maps absolute image paths to captions. Each line has `image`, relative to the file, and `caption`."""
    with wrap_parse_errors(f'{path} has a line without the strings "image" and "caption"; correct it'):
        return {
            str(files.resolve_path(os.path.join(path.parent, row["image"]))): row["caption"].strip()
            for row in files.read_jsonl(path)
        }


def find_captions(root: epath.Path) -> dict[str, str]:
    """Maps absolute image paths to the captions in the directory `root` or in its parent."""
    captions = read_coco_captions(root) if root.is_dir() else {}
    for directory in (root.parent, root):
        if directory.is_dir() and (directory / CAPTIONS_FILE).exists():
            captions |= read_captions(directory / CAPTIONS_FILE)
    return captions
