"""The batched predictor behind `predict`, `eval`, pseudo-labels and `Segmenter.predict`.

Images are split into windows, and `_predict_window` takes one window through every step: decode and resize on
the host; the network, the CRF, upsampling and the argmax on the device; uint8 masks back to the host.
"""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from data_prep.errors import UserError, capture_user_error, require
from data_prep.execution.parallel import drain_list, map_in_shared_pool, split_chunks, thread_map
from data_prep.imaging import tiling
from data_prep.imaging.images import limit_longer_side
from data_prep.imaging.masks import resize_mask
from data_prep.imaging.tiling import ProbabilityMaps
from data_prep.imaging.transforms import LazyImage
from webseg_jax.engine import batching
from webseg_jax.engine.device_function import DeviceFunction, KeyedCache, get_device_function, precompile
from webseg_jax.engine.devices import Device, PyTree
from webseg_jax.engine.input_provider import (
    MAX_DECODED_PIXELS,
    InputProvider,
    ViewSelector,
    limit_decoded_pixels,
)
from webseg_jax.inference import mask_decoder
from webseg_jax.inference.mask_decoder import DecodedMask, MaskDecoder, MaskRequest
from webseg_jax.inference.score_table import ScoreBatch, build_score_table
from webseg_jax.settings import InferenceSettings

ErrorHandler = Callable[[LazyImage, UserError], None]
Outcome = tuple[LazyImage, Any]  # An image with its result, or with the UserError that reading it raised.

BATCHES_PER_WINDOW = 8
_MAX_WINDOW_PIXELS = 50_000_000


@dataclasses.dataclass(frozen=True)
class MaskOptions:
    max_size: int = 0  # Upper limit of a mask's longer side, in pixels; 0 keeps the image's size.
    get_allowed_classes: Callable[[LazyImage], np.ndarray] | None = None  # Returns bool [C]; None allows all.
    # A pixel whose class has a lower probability before the CRF becomes background. None computes no
    # confidence at all.
    threshold: float | None = None

    def __post_init__(self) -> None:
        threshold: Any = self.threshold
        require(
            threshold is None or (isinstance(threshold, numbers.Real) and 0 <= float(threshold) <= 1),
            f"threshold must be a probability from 0 to 1, got {threshold!r}",
        )

    def get_mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, int]:
        return limit_longer_side(image_shape, self.max_size or max(image_shape))


@dataclasses.dataclass(frozen=True)
class _Item:
    """An image in a window. `maps` replace the network's output for a block of a tiled image."""

    image: LazyImage
    error: UserError | None = None
    maps: ProbabilityMaps | None = None


class _Block(NamedTuple):
    """A part of a tiled image, with the blended scores of the tiles that overlap it."""

    image_index: int
    region: tuple[slice, slice]
    image: LazyImage
    maps: ProbabilityMaps


@dataclasses.dataclass(frozen=True)
class Predictor:
    score_views: DeviceFunction  # A list of network inputs, one per view -> their probabilities [B, h, w, C].
    provider: InputProvider
    select_views: ViewSelector
    settings: InferenceSettings
    class_count: int
    is_softmax: bool  # Whether the probabilities at each position sum to 1.
    precompilations: KeyedCache  # Has a key for each background compilation that was started.
    requested_batch_size: int = 0

    def predict_masks(
        self, images: Iterable[LazyImage], options: MaskOptions, on_error: ErrorHandler | None = None
    ) -> Iterator[tuple[LazyImage, DecodedMask]]:
        """Yields each image with its mask, in order. Without `on_error`, an unreadable image raises."""
        items = _read_headers(images)
        if self.settings.tile:
            outcomes = self._map_tiled_items(functools.partial(self._decode_blocks, options), items)
        else:
            outcomes = self._map_items(
                functools.partial(self._predict_window, options), self._populate_cache(items)
            )
        return _report_errors(outcomes, on_error)

    def predict_probabilities(self, images: Iterable[LazyImage]) -> Iterator[tuple[LazyImage, np.ndarray]]:
        """Yields each image with its probabilities before the CRF, float32 [H, W, C], in order.

        They are upsampled on the host, because the result is far larger than the network's output.
        """
        if self.settings.tile:
            return _report_errors(self._map_tiled_items(self._upsample_blocks, _read_headers(images)), None)
        return thread_map(
            lambda result: (result[0], tiling.upsample_maps(result[1], result[0].shape)),
            self.predict_maps(images),
        )

    def predict_maps(self, images: Iterable[LazyImage]) -> Iterator[tuple[LazyImage, ProbabilityMaps]]:
        """Yields each image with its unflipped class probabilities on the host, in order."""
        return _report_errors(
            self._map_items(self._score_window, self._populate_cache(_read_headers(images))), None
        )

    def _populate_cache(self, items: Iterable[_Item]) -> Iterable[_Item]:
        """Stores the features of all `items`, if the provider stores any, and then yields the items."""
        if not self.provider.stores_features:
            return items
        items = list(items)
        self.provider.populate_cache(
            [item.image.record for item in items if not item.error], self.select_views
        )
        return drain_list(items)

    def _map_items(
        self, process_window: Callable[[int, Device, list[_Item]], list[Outcome]], items: Iterable[_Item]
    ) -> Iterator[Outcome]:
        is_small_job, items = batching.peek_is_small_job(items)
        batch_size = 1 if is_small_job else select_batch_size(self.settings, self.requested_batch_size)
        return batching.map_windows(
            functools.partial(process_window, batch_size),
            split_chunks(
                items, batch_size * _get_batch_count(batch_size), _get_pixel_count, _MAX_WINDOW_PIXELS
            ),
            get_size=lambda window: sum(map(_get_pixel_count, window)),
            max_size_per_device=MAX_DECODED_PIXELS,
        )

    def _predict_window(
        self, options: MaskOptions, batch_size: int, device: Device, window: list[_Item]
    ) -> list[Outcome]:
        decoder = MaskDecoder(
            self.settings.crf_settings if self.settings.crf else None,
            min(mask_decoder.select_batch_size(self.class_count, self.requested_batch_size), batch_size),
        )

        def preprocess_item(item: _Item) -> tuple[list[PyTree], MaskRequest]:
            shape = options.get_mask_shape(item.image.shape)
            with limit_decoded_pixels(item.image):
                guide = mask_decoder.prepare_guide(item.image.pixels, shape) if self.settings.crf else None
                return self._load_inputs(item), MaskRequest(shape, guide)

        if first_item := next((item for item in window if not item.error), None):
            self._precompile(device, first_item, batch_size, decoder, options)

        def process_items(items: list[_Item], preprocessed: list[Any]) -> list[DecodedMask]:
            inputs, requests = zip(*preprocessed, strict=True)
            allowed_classes = np.ones((len(items), self.class_count), bool)
            if options.get_allowed_classes:
                allowed_classes = np.array([options.get_allowed_classes(item.image) for item in items])
            has_maps = items[0].maps is not None
            score_views = get_device_function(_return_inputs) if has_maps else self.score_views
            batches: list[ScoreBatch] = list(batching.run_batches(score_views, device, inputs, batch_size))
            table = build_score_table(
                device,
                batches,
                flips=tuple(view.flip and not has_maps for view in self.select_views(items[0].image)),
                is_portrait=np.array([request.is_portrait for request in requests]),
                allowed_classes=allowed_classes,
                min_batch_count=_get_batch_count(batch_size),
            )
            return decoder.decode(device, table, requests, options.threshold)

        return _process_readable(window, preprocess_item, process_items)

    def _score_window(self, batch_size: int, device: Device, window: list[_Item]) -> list[Outcome]:
        def preprocess_item(item: _Item) -> list[PyTree]:
            with limit_decoded_pixels(item.image):
                return self._load_inputs(item)

        def process_items(items: list[_Item], inputs: list[Any]) -> list[ProbabilityMaps]:
            outputs = batching.fetch_outputs(
                batching.run_batches(self.score_views, device, inputs, batch_size)
            )
            views = self.select_views(items[0].image)
            return [
                [scores[:, ::-1] if view.flip else scores for view, scores in zip(views, maps, strict=True)]
                for maps in outputs
            ]

        return _process_readable(window, preprocess_item, process_items)

    def _load_inputs(self, item: _Item) -> list[PyTree]:
        return item.maps or [
            self.provider.get_input(item.image, view) for view in self.select_views(item.image)
        ]

    def _precompile(
        self, device: Device, item: _Item, batch_size: int, decoder: MaskDecoder, options: MaskOptions
    ) -> None:
        """Compiles the network and the CRF for `item` in the background, once for each set of shapes."""
        if item.maps is None and not self.provider.stores_features:
            shapes = [(batch_size, *view.shape, 3) for view in self.select_views(item.image)]
            inputs = [{"image": jax.ShapeDtypeStruct(shape, np.uint8)} for shape in shapes]
            self.precompilations.get(
                (self.score_views, device, *shapes),
                lambda: precompile(functools.partial(self.score_views.compile, device, inputs)),
            )
        if self.settings.crf:
            bucket_shape = MaskRequest(options.get_mask_shape(item.image.shape), None).bucket_shape
            arguments = device, bucket_shape, self.class_count
            self.precompilations.get(
                (decoder, *arguments), lambda: precompile(functools.partial(decoder.compile_crf, *arguments))
            )

    def _map_tiled_items(
        self, process_blocks: Callable[[list[LazyImage], list[_Block]], Sequence[Any]], items: Iterable[_Item]
    ) -> Iterator[Outcome]:
        """Calls `process_blocks` with the readable images of each window, and with their scored blocks."""

        def process_items(items: list[_Item], all_pixels: list[np.ndarray]) -> Sequence[Any]:
            return process_blocks([item.image for item in items], self._score_blocks(all_pixels))

        for window in split_chunks(items, batching.MAX_BATCH_SIZE, _get_pixel_count, _MAX_WINDOW_PIXELS):
            yield from _process_readable(window, lambda item: item.image.pixels, process_items)

    def _score_blocks(self, all_pixels: list[np.ndarray]) -> list[_Block]:
        """Scores overlapping tiles of each image, and blends their scores into disjoint blocks."""
        tilings = [tiling.compute_tiling(pixels.shape[:2], self.settings.tile) for pixels in all_pixels]
        tiles = [
            _Item(LazyImage(pixels[region]))
            for pixels, (y_axis, x_axis) in zip(all_pixels, tilings, strict=True)
            for region in itertools.product(y_axis.tiles, x_axis.tiles)
        ]
        tile_maps = (maps for _, maps in self._map_items(self._score_window, tiles))
        blocks = []
        for image_index, (pixels, (y_axis, x_axis)) in enumerate(zip(all_pixels, tilings, strict=True)):
            image_maps = itertools.islice(tile_maps, len(y_axis.tiles) * len(x_axis.tiles))
            views = [tiling.blend_tile_scores(view, y_axis, x_axis) for view in zip(*image_maps, strict=True)]
            if self.is_softmax:  # The blend is a root mean square, which does not preserve the sum.
                views = [view / view.sum(-1, keepdims=True) for view in views]
            for region, *maps in zip(itertools.product(y_axis.blocks, x_axis.blocks), *views, strict=True):
                blocks.append(_Block(image_index, region, LazyImage(pixels[region]), maps))
        return blocks

    def _decode_blocks(
        self, options: MaskOptions, images: list[LazyImage], blocks: list[_Block]
    ) -> list[DecodedMask]:
        image_by_block = {block.image: images[block.image_index] for block in blocks}
        get_classes = options.get_allowed_classes
        block_options = MaskOptions(
            get_allowed_classes=get_classes and (lambda block: get_classes(image_by_block[block])),
            threshold=options.threshold,
        )
        outcomes = self._map_items(
            functools.partial(self._predict_window, block_options),
            [_Item(block.image, maps=block.maps) for block in blocks],
        )
        masks = [np.empty(image.shape, np.uint8) for image in images]
        confidence_sums = np.zeros((len(images), self.class_count))
        for block, (_, result) in zip(blocks, outcomes, strict=True):
            masks[block.image_index][block.region] = result.mask
            confidence_sums[block.image_index] += result.confidence_sums
        return [
            DecodedMask(resize_mask(mask, options.get_mask_shape(mask.shape)), sums)
            for mask, sums in zip(masks, confidence_sums, strict=True)
        ]

    def _upsample_blocks(self, images: list[LazyImage], blocks: list[_Block]) -> list[np.ndarray]:
        results = [np.empty((*image.shape, self.class_count), np.float32) for image in images]
        for block in blocks:
            results[block.image_index][block.region] = tiling.upsample_maps(block.maps, block.image.shape)
        return results


def select_batch_size(settings: InferenceSettings, requested_size: int = 0, memory_bytes: int = 0) -> int:
    """Returns the network's batch size. All views of a batch run in one program."""
    sizes = [round(settings.size * scale) for scale in settings.scales] * (1 + settings.flip)
    bytes_per_image = sum(batching.estimate_network_bytes((size, size)) for size in sizes)
    return batching.select_batch_size(bytes_per_image, requested_size, memory_bytes)


def _get_batch_count(batch_size: int) -> int:
    return BATCHES_PER_WINDOW if batch_size > 1 else 1


def _get_pixel_count(item: _Item) -> int:
    return 0 if item.error else math.prod(item.image.shape)


def _return_inputs(inputs: PyTree) -> PyTree:
    return inputs


def _read_headers(images: Iterable[LazyImage]) -> Iterator[_Item]:
    """Reads each image's size, which bounds the memory of a window before anything is decoded."""

    def read_header(image: LazyImage) -> _Item:
        shape = capture_user_error(lambda: image.shape)
        return _Item(image, shape if isinstance(shape, UserError) else None)

    return thread_map(read_header, images)


def _process_readable(
    window: list[_Item],
    preprocess: Callable[[_Item], Any],
    process: Callable[[list[_Item], list[Any]], Sequence[Any]],
) -> list[Outcome]:
    """Runs `preprocess` on threads, and `process` on the items for which it raised no UserError."""
    results = map_in_shared_pool(lambda item: item.error or capture_user_error(preprocess, item), window)
    readable = [index for index, result in enumerate(results) if not isinstance(result, UserError)]
    if readable:
        outputs = process([window[index] for index in readable], [results[index] for index in readable])
        for index, output in zip(readable, outputs, strict=True):
            results[index] = output
    return [(item.image, result) for item, result in zip(window, results, strict=True)]


def _report_errors(outcomes: Iterable[Outcome], on_error: ErrorHandler | None) -> Iterator[Outcome]:
    for image, result in outcomes:
        if not isinstance(result, UserError):
            yield image, result
        elif on_error:
            on_error(image, result)
        else:
            raise result
