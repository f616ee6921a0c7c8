"""The model card: Markdown with the Hugging Face hub's YAML header, and a checksum that detects edits."""

import re
from collections.abc import Iterable, Sequence

import yaml
from etils import epath

from data_prep.execution.progress import logger
from data_prep.storage import files

CARD_FILE = "README.md"

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~$#!@]")
_INTRODUCTION = """\
# Semantic segmentation model

webseg trained this model. It assigns one of the classes below to each pixel of an image.

```python
import webseg_jax

model = webseg_jax.load("hf://OWNER/NAME")  # Or the path of this directory.
mask = model.predict("photo.jpg")  # uint8 [H, W] of the values below
```"""


def render_card(classes: Sequence[str], sections: Iterable[str] = (), base_repository: str = "") -> str:
    """Returns a card with a table of `classes`, followed by the Markdown `sections`.

    `base_repository` is the hub repository of the backbone's pretrained weights, if there is one.
    """
    header = {
        "library_name": "webseg",
        "pipeline_tag": "image-segmentation",
        "tags": ["semantic-segmentation", "jax"],
    } | ({"base_model": base_repository} if base_repository else {})
    blocks = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        _INTRODUCTION,
        "## Classes",
        format_table(("Mask value", "Class"), enumerate(classes)),
        *sections,
    ]
    # A name from the file system may hold bytes that are not UTF-8.
    body = "\n\n".join(blocks).encode(errors="replace").decode()
    return _append_checksum(body)


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Returns a Markdown table in which every cell is plain text."""
    lines = [header, ["---"] * len(header), *([escape_markdown(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escape_markdown(text: str) -> str:
    """Returns `text` on one line, with a backslash before each character that could start markup."""
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))


def read_card(directory: epath.Path) -> str:
    """Returns the card of the model in `directory`, or "" if it has none."""
    path = directory / CARD_FILE
    return path.read_bytes().decode(errors="replace") if path.exists() else ""


def write_card(directory: epath.Path, card: str) -> None:
    """Writes `card`, unless `directory` has a card that was edited after `render_card`."""
    existing_card = read_card(directory)
    if existing_card == card:
        return
    if existing_card and existing_card != _append_checksum(existing_card.rpartition("\n\n")[0]):
        logger.warning(f"{directory / CARD_FILE} was edited, so it is not updated; delete it for a new one")
        return
    files.write_bytes(directory / CARD_FILE, card.encode())


def _append_checksum(body: str) -> str:
    return f"{body}\n\n<!-- webseg checksum {files.hash_bytes(body.encode())} -->\n"
