"""The PyTorch baseline of the training loader. Its worker processes import this module, but not JAX."""

import pathlib
import random
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from benchmarks.torch_models import normalize_images

_LENGTH = 10**7  # The images repeat.


class RandomCropDataset(torch.utils.data.Dataset):
    """Randomly zoomed and flipped crops of `images/NAME.jpg` and `masks/NAME.png`.

    The usual form resizes the whole image, crops it and normalizes it. The tuned form resizes only the crop,
    and returns uint8.
    """

    def __init__(
        self, image_paths: Sequence[str], size: int, zoom_range: tuple[float, float], is_tuned: bool
    ) -> None:
        self.path_pairs = [
            (path, path.parent.parent / "masks" / f"{path.stem}.png")
            for path in map(pathlib.Path, image_paths)
        ]
        self.size = size
        self.zoom_range = zoom_range
        self.is_tuned = is_tuned

    def __len__(self) -> int:
        return _LENGTH

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = map(Image.open, self.path_pairs[index % len(self.path_pairs)])
        crop_length = 0.64 * max(image.size) / random.uniform(*self.zoom_range)
        left, top = (random.uniform(0, max(length - crop_length, 0)) for length in image.size)
        box = left, top, min(left + crop_length, image.width), min(top + crop_length, image.height)
        scale = self.size / crop_length
        flip = random.random() < 0.5

        def crop_image(source: Image.Image, method: int, fill: int | tuple[int, ...]) -> torch.Tensor:
            if self.is_tuned:
                crop_size = [round((box[axis + 2] - box[axis]) * scale) for axis in (0, 1)]
                crop = source.resize(crop_size, method, box)
            else:
                resized = source.resize([round(length * scale) for length in source.size], method)
                crop = resized.crop([coordinate * scale for coordinate in box])
            padded = Image.new(crop.mode, (self.size, self.size), fill)
            padded.paste(crop)
            return torch.from_numpy(np.array(padded.transpose(Image.FLIP_LEFT_RIGHT) if flip else padded))

        pixels = crop_image(image, Image.BILINEAR, (124, 116, 104))
        labels = crop_image(mask, Image.NEAREST, 255)
        return (pixels, labels) if self.is_tuned else (normalize_images(pixels[None])[0], labels.long())
