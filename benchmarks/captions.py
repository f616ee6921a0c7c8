"""Compares `webseg caption` with a plain transformers loop.

    python -m benchmarks.captions WEB LABELS [--images 128]

WEB is an image directory, and LABELS is as for benchmarks.language. Both implementations use the same model,
dtype, prompt and token limit, without image splitting. Loading the model is not timed.
"""

import argparse
import os
import random
import time
from collections.abc import Callable

from PIL import Image
from tabulate import tabulate

from benchmarks.language import read_labels, score_tags
from data_prep.execution.parallel import thread_map
from data_prep.language.captioner import Captioner
from data_prep.language.settings import CaptionSettings
from data_prep.storage.files import Blob

CaptionFunction = Callable[[list[str]], list[str]]  # Maps image paths to captions.


def build_webseg_function(settings: CaptionSettings) -> CaptionFunction:
    captioner = Captioner(settings)

    def caption_images(paths: list[str]) -> list[str]:
        images = list(thread_map(captioner.load_image, map(Blob, paths)))
        offsets = range(0, len(images), settings.batch_size)
        return [
            text for offset in offsets for text in captioner(images[offset : offset + settings.batch_size])
        ]

    return caption_images


def build_baseline_function(settings: CaptionSettings) -> CaptionFunction:
    import transformers

    reference = Captioner(settings)
    processor = transformers.AutoProcessor.from_pretrained(settings.model)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        settings.model, dtype=reference.model.dtype
    )
    model.to(reference.model.device)

    def caption_image(path: str) -> str:
        image = Image.open(path).convert("RGB")
        inputs = processor(
            images=[image], text=reference.input_text, do_image_splitting=False, return_tensors="pt"
        )
        tokens = model.generate(
            **inputs.to(model.device, model.dtype), max_new_tokens=settings.max_new_tokens
        )
        text = processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return reference.extract_first_sentence(text)

    return lambda paths: list(map(caption_image, paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image_directory", metavar="WEB")
    parser.add_argument("labels", metavar="LABELS")
    parser.add_argument("--images", dest="image_count", type=int, default=128)
    arguments = parser.parse_args()
    labels = read_labels(arguments.labels)
    names = random.Random(0).sample(sorted(labels), arguments.image_count)
    paths = [os.path.join(arguments.image_directory, name) for name in names]
    rows = []
    for implementation, build_function in (
        ("webseg", build_webseg_function),
        ("baseline", build_baseline_function),
    ):
        caption_images = build_function(CaptionSettings())
        caption_images(paths[:2])  # Warm-up.
        start_time = time.perf_counter()
        captions = dict(zip(names, caption_images(paths), strict=True))
        throughput = len(names) / (time.perf_counter() - start_time)
        rows.append({"implementation": implementation, "images/s": throughput} | score_tags(captions, labels))
    print(tabulate(rows, "keys", floatfmt=".3f"))
    print(f"ratio {rows[0]['images/s'] / rows[1]['images/s']:.2f}")


if __name__ == "__main__":
    main()
