"""The DeepLab, SEC and WILSON training steps that the benchmarks time, and a random batch for each."""

import dataclasses

import numpy as np

from webseg_jax.settings import BackboneSettings, HeadSettings, TrainSettings

NUM_CLASSES = 21
OLD_CLASS_COUNT = 16  # Of WILSON's teacher.
SGD = TrainSettings(optimizer="sgd", learning_rate=1e-5, weight_decay=5e-4, decay_every=7000)


@dataclasses.dataclass(frozen=True)
class StepCase:
    objective: str
    depth: int  # Of the ResNet.
    head: HeadSettings
    size: int
    accelerator_batch_size: int  # As in the paper.
    cpu_batch_size: int

    @property
    def backbone(self) -> BackboneSettings:
        settings = BackboneSettings(f"resnet{self.depth}", weights="random", frozen=False)
        return (
            dataclasses.replace(settings, stride=16, norm="sync") if self.objective == "wilson" else settings
        )

    def create_batch(self, batch_size: int) -> dict[str, np.ndarray]:
        """Returns `image`, 8 x 8 colour blocks with noise; a random `mask` at stride 8; and one of `tags`."""
        rng = np.random.default_rng(0)
        grid_size = -(-self.size // 8)
        blocks = rng.integers(230, size=(batch_size, 8, 8, 3)).repeat(grid_size, 1).repeat(grid_size, 2)
        blocks = blocks[:, : self.size, : self.size]
        tags = np.eye(NUM_CLASSES, dtype=bool)[rng.integers(OLD_CLASS_COUNT, NUM_CLASSES, size=batch_size)]
        tags[:, 0] = True
        return {
            "image": (blocks + rng.integers(26, size=blocks.shape)).astype(np.uint8),
            "mask": rng.integers(NUM_CLASSES, size=(batch_size, grid_size, grid_size), dtype=np.uint8),
            "tags": tags,
        }

    def add_loader_keys(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns `batch` as webseg's loader would supply it. WILSON's has no mask."""
        batch_size = len(batch["image"])
        batch = batch | {"weight": np.ones(batch_size, np.float32), "second": np.zeros(batch_size, bool)}
        if self.objective == "wilson":
            del batch["mask"]
        return batch


_LARGE_FOV_HEAD = HeadSettings("largefov", width=512, dropout=0.5)
_WILSON_HEAD = HeadSettings("deeplab3", localizer=(256, 3))
STEP_CASES = {
    "deeplab-resnet50": StepCase(
        "segmentation", depth=50, head=_LARGE_FOV_HEAD, size=321, accelerator_batch_size=16, cpu_batch_size=4
    ),
    "sec-resnet50": StepCase(
        "sec", depth=50, head=_LARGE_FOV_HEAD, size=321, accelerator_batch_size=15, cpu_batch_size=4
    ),
    "wilson-resnet101": StepCase(
        "wilson", depth=101, head=_WILSON_HEAD, size=512, accelerator_batch_size=24, cpu_batch_size=2
    ),
}
