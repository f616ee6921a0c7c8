"""Synthetic scenes with exact masks, for the demo, the benchmarks and the tests."""

import colorsys
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from PIL import Image, ImageDraw

from data_prep.datasets.class_names import build_class_list
from data_prep.imaging import images, masks
from data_prep.storage import files

Colour = tuple[int, ...]
# (`ImageDraw` method, points in the unit square, colour) triples, in drawing order.
ShapePrimitives = list[tuple[str, Sequence[float], Colour]]
Rng = np.random.Generator

_WHITE = (245, 245, 240)
_DARK_GREY = (30, 30, 35)
_BROWN = (110, 70, 40)
_SUPERSAMPLING = 2
_WRONG_RESULT_INTERVAL = 5


def _sample_colour(
    rng: Rng, hue_range: tuple[float, float] = (0, 1), saturation: float = 0.8, value: float = 0.85
) -> Colour:
    channels = colorsys.hsv_to_rgb(
        rng.uniform(*hue_range), saturation * rng.uniform(0.8, 1.1), value * rng.uniform(0.8, 1.1)
    )
    return tuple(int(255 * channel) for channel in channels)


def _sample_balloon(rng: Rng) -> ShapePrimitives:
    colours = _sample_colour(rng), _sample_colour(rng)
    stripes: ShapePrimitives = [
        ("ellipse", (0.5 - radius, 0, 0.5 + radius, 0.74), colours[index % 2])
        for index, radius in enumerate((0.38, 0.28, 0.17, 0.06))
    ]
    return [
        ("polygon", (0.22, 0.6, 0.78, 0.6, 0.56, 0.88, 0.44, 0.88), colours[0]),
        *stripes,
        ("rectangle", (0.42, 0.88, 0.58, 1), _BROWN),
    ]


def _sample_car(rng: Rng) -> ShapePrimitives:
    body_points = (0, 0.72, 0.02, 0.48, 0.2, 0.45, 0.32, 0.22, 0.68, 0.22, 0.8, 0.45, 0.98, 0.52, 1, 0.72)
    window_colour = (190, 225, 245)
    return [
        ("polygon", body_points, _sample_colour(rng)),
        ("polygon", (0.27, 0.45, 0.35, 0.27, 0.48, 0.27, 0.48, 0.45), window_colour),
        ("polygon", (0.52, 0.45, 0.52, 0.27, 0.65, 0.27, 0.74, 0.45), window_colour),
        *(
            ("ellipse", (x - radius, 0.72 - radius, x + radius, 0.72 + radius), colour)
            for x in (0.23, 0.77)
            for radius, colour in ((0.12, _DARK_GREY), (0.05, _WHITE))
        ),
    ]


def _sample_fish(rng: Rng) -> ShapePrimitives:
    body_colour = _sample_colour(rng)
    fin_colour = _sample_colour(rng)
    return [
        ("polygon", (0.65, 0.5, 1, 0.24, 0.93, 0.5, 1, 0.76), fin_colour),
        ("polygon", (0.25, 0.3, 0.5, 0.12, 0.58, 0.35), fin_colour),
        ("ellipse", (0, 0.24, 0.78, 0.76), body_colour),
        ("polygon", (0.33, 0.52, 0.52, 0.45, 0.5, 0.66), fin_colour),
        ("ellipse", (0.1, 0.38, 0.21, 0.49), _WHITE),
        ("ellipse", (0.13, 0.41, 0.18, 0.46), _DARK_GREY),
    ]


def _sample_house(rng: Rng) -> ShapePrimitives:
    return [
        ("rectangle", (0.12, 0.42, 0.88, 1), _sample_colour(rng, saturation=0.3)),
        ("rectangle", (0.68, 0.08, 0.78, 0.35), _BROWN),
        ("polygon", (0, 0.45, 0.5, 0.02, 1, 0.45), _sample_colour(rng, hue_range=(0, 0.08), value=0.6)),
        ("rectangle", (0.42, 0.66, 0.58, 1), _BROWN),
        *(
            ("rectangle", (x, y, x + 0.07, y + 0.08), _DARK_GREY)
            for x in (0.19, 0.27, 0.66, 0.74)
            for y in (0.55, 0.64)
        ),
    ]


def _sample_star(rng: Rng) -> ShapePrimitives:
    angles = np.arange(10) * np.pi / 5
    points = 0.5 + np.tile([0.5, 0.22], 5)[:, None] * np.c_[np.sin(angles), -np.cos(angles)]
    return [("polygon", points.ravel().tolist(), _sample_colour(rng))]


_OBJECT_SAMPLERS: dict[str, Callable[[Rng], ShapePrimitives]] = {
    "balloon": _sample_balloon,
    "car": _sample_car,
    "fish": _sample_fish,
    "house": _sample_house,
}
CLASSES = build_class_list(_OBJECT_SAMPLERS)


def _render_background(rng: Rng, height: int, width: int) -> Image.Image:
    """Renders a vertical gradient with up to three clouds, and three hills."""
    weights = np.linspace(0, 1, height)[:, None, None]
    top_colour = _sample_colour(rng, hue_range=(0.5, 0.7), saturation=0.5)
    bottom_colour = _sample_colour(rng, saturation=0.15)
    gradient = np.multiply(top_colour, 1 - weights) + np.multiply(bottom_colour, weights)
    image = Image.fromarray(np.broadcast_to(gradient, (height, width, 3)).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for x, y in rng.uniform(0, (width, height / 3), (rng.integers(4), 2)):
        draw.ellipse((x, y, x + width / 5, y + height / 16), _WHITE)
    x_values = np.linspace(0, width, 24)
    for level in np.sort(rng.uniform(0.4, 0.9, 3)):
        y_values = height * (level + 0.05 * np.sin(x_values / width * rng.uniform(2, 9) + rng.uniform(0, 6)))
        colour = _sample_colour(rng, hue_range=(0.1, 0.4), saturation=0.5, value=0.6)
        draw.polygon([0, height, *np.c_[x_values, y_values].ravel(), width, height], colour)
    return image


def render_scene(
    rng: Rng, object_names: Sequence[str], shape: images.Shape = (300, 400)
) -> tuple[np.ndarray, np.ndarray]:
    """Returns an image [H, W, 3] with the objects in one row, and its mask [H, W].

    A name that is not in `CLASSES` gives a star, which is background in the mask.
    """
    height = _SUPERSAMPLING * shape[0]
    width = _SUPERSAMPLING * shape[1]
    image = _render_background(rng, height, width)
    mask = Image.new("L", (width, height))
    for index, name in enumerate(object_names):
        column_width = width / len(object_names)
        size = min(column_width, height) * rng.uniform(0.55, 0.9)
        corner = np.array([index * column_width, 0]) + rng.uniform(0, (column_width - size, height - size))
        axis_signs = rng.choice([-1, 1]), 1
        for method, unit_points, colour in _OBJECT_SAMPLERS.get(name, _sample_star)(rng):
            points = corner + size * (0.5 + (np.reshape(unit_points, (-1, 2)) - 0.5) * axis_signs)
            coordinates = (points if method == "polygon" else np.sort(points, 0)).ravel().tolist()
            getattr(ImageDraw.Draw(image), method)(coordinates, colour)
            getattr(ImageDraw.Draw(mask), method)(coordinates, CLASSES.index(name) if name in CLASSES else 0)
    noisy_image = images.resize_image(np.asarray(image), shape) + rng.normal(0, 3, (*shape, 1))
    return noisy_image.clip(0, 255).astype(np.uint8), masks.resize_mask(np.asarray(mask), shape)


def write_noisy_web_dataset(
    directory: epath.Path, images_per_class: int, shape: images.Shape = (300, 400)
) -> None:
    """Writes a `folder:` source in which every fifth image has another object, or none."""
    for class_index, name in enumerate(_OBJECT_SAMPLERS):
        wrong_choices = [
            [],
            ["star"],
            *([other_name] for other_name in _OBJECT_SAMPLERS if other_name != name),
        ]
        for index in range(images_per_class):
            rng = np.random.default_rng([class_index, index])
            is_wrong = (index + 1) % _WRONG_RESULT_INTERVAL == 0
            object_names = wrong_choices[rng.integers(len(wrong_choices))] if is_wrong else [name]
            image, _ = render_scene(rng, object_names, shape)
            files.write_bytes(directory / name / f"{index:03d}.jpg", images.encode_jpeg(image))


def write_segmentation_dataset(
    directory: epath.Path, image_count: int, shape: images.Shape = (300, 400), seed: int = 99
) -> None:
    """Writes `images/`, `masks/` and `classes.txt`, with one or two objects per image."""
    files.write_bytes(directory / "classes.txt", "".join(f"{name}\n" for name in CLASSES).encode())
    for index in range(image_count):
        rng = np.random.default_rng([seed, index])
        object_names = [CLASSES[1 + index % len(_OBJECT_SAMPLERS)], *rng.choice(CLASSES[1:], rng.integers(2))]
        image, mask = render_scene(rng, object_names, shape)
        files.write_bytes(directory / "images" / f"{index:03d}.jpg", images.encode_jpeg(image))
        files.write_bytes(directory / "masks" / f"{index:03d}.png", masks.encode_mask(mask))
