"""A `fast` model in plain PyTorch and pydensecrf: python -m benchmarks.plain_predict WORKLOAD OUT [COUNT]

WORKLOAD is a directory that `benchmarks.workload` wrote. The script prints the throughput of its loop.
"""

import json
import pathlib
import sys
import time

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from torch.nn import functional as F

from benchmarks.crf_peer import predict_pydensecrf_mask
from benchmarks.torch_models import normalize_images
from webseg_jax.settings import CrfSettings

INPUT_SIZE = 448
GRID_SIZE = INPUT_SIZE // 14
PREFIX_TOKEN_COUNT = 5  # The class token and four registers.


@torch.inference_mode()
def main(workload_directory: str, output_directory: str, image_count: str = "") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backbone = transformers.AutoModel.from_pretrained(f"{workload_directory}/dinov2").to(device)
    tensors = safetensors.torch.load_file(f"{workload_directory}/model/model.safetensors", device)
    head = {key.partition("/head/")[2]: value for key, value in tensors.items()}
    pathlib.Path(output_directory).mkdir(exist_ok=True)
    paths = sorted(pathlib.Path(workload_directory, "images").glob("*.jpg"))[
        : int(image_count or sys.maxsize)
    ]
    start_time = time.perf_counter()
    for path in paths:
        image = Image.open(path).convert("RGB")
        pixels = np.array(image.resize((INPUT_SIZE, INPUT_SIZE), Image.Resampling.BILINEAR))
        tokens = backbone(normalize_images(torch.tensor(pixels, device=device)[None])).last_hidden_state
        features = (tokens[0, PREFIX_TOKEN_COUNT:] - head["norm/mean"]) / (head["norm/var"] + 1e-5).sqrt()
        hidden = (features @ head["hidden/kernel"] + head["hidden/bias"]).relu()
        logits = torch.cat([features, hidden], 1) @ head["classifier/kernel"] + head["classifier/bias"]
        affinity = (F.normalize(features) @ F.normalize(features).T / 0.1).softmax(1)
        scores = (affinity @ logits.softmax(1)).T.reshape(1, -1, GRID_SIZE, GRID_SIZE)
        scores = F.interpolate(scores, image.size[::-1], mode="bilinear")
        mask = predict_pydensecrf_mask(
            np.array(image), scores[0].permute(1, 2, 0).cpu().numpy(), CrfSettings()
        )
        Image.fromarray(mask).save(f"{output_directory}/{path.stem}.png")
    print(
        json.dumps(
            {"images": len(paths), "images_per_second": len(paths) / (time.perf_counter() - start_time)}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
