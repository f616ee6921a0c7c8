"""WILSON's localizer: an auxiliary head that learns the positions of the tagged classes."""

import flax.linen as nn
import jax
from jax import Array

from webseg_jax.models.layers import TORCH_KERNEL_INIT, Conv, Dense, Norm, TrainingContext


class Localizer(nn.Module):
    width: int
    kernel_size: int
    num_classes: int

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> dict[str, Array]:
        """Features [B, h, w, D] -> two logit maps [B, h, w, C].

        `localizer_logits` uses the batch's norm statistics, and is trained. `localizer_inference_logits` uses
        the running statistics, has no gradient, and provides the student's targets.
        """
        conv1, conv2 = (
            Conv(self.width, self.kernel_size, kernel_init=TORCH_KERNEL_INIT, use_bias=False, name=name)
            for name in ("conv1", "conv2")
        )
        norm1 = Norm(name="norm1")
        norm2 = Norm(name="norm2")
        classifier = Dense(self.num_classes, TORCH_KERNEL_INIT, name="classifier")
        hidden = conv1(x)  # 90% of the localizer's arithmetic, and identical in both modes.

        def compute_logits(context: TrainingContext | None) -> Array:
            y = conv2(nn.leaky_relu(norm1(hidden, context)))
            return classifier(nn.leaky_relu(norm2(y, context)))

        # The inference pass comes first, as the training pass updates the running statistics.
        inference_logits = jax.lax.stop_gradient(compute_logits(None))
        return {"localizer_inference_logits": inference_logits, "localizer_logits": compute_logits(training)}
