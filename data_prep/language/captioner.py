"""Batched captioning with any transformers image-to-text model."""

import importlib.util
import os
import re
from typing import Any

import numpy as np
from PIL import Image

from data_prep.errors import UserError, require
from data_prep.imaging import images
from data_prep.language.settings import CaptionSettings
from data_prep.storage.files import Blob

_INPUT_SIZE = 512  # Without image splitting, no supported model has a much larger input.
_LOCAL_RANK_VARIABLES = ("SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK")


def check_caption_dependencies() -> None:
    require(
        all(map(importlib.util.find_spec, ("torch", "transformers"))),
        "captions need transformers and PyTorch; "
        'in the webseg source directory, run: pip install ".[caption]"',
    )


def select_device_index(device_count: int) -> int:
    """Returns a different index for each process on this host, from the launcher's local rank."""
    local_rank = next(
        filter(str.isdecimal, (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)), "0"
    )
    return int(local_rank) % device_count


class Captioner:
    """Runs on an accelerator if there is one. It executes no code and loads no pickle from the model."""

    def __init__(self, settings: CaptionSettings) -> None:
        check_caption_dependencies()
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.settings = settings
        device = torch.device("cpu")
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            device = torch.device(accelerator.type, select_device_index(torch.accelerator.device_count()))
        # Without hardware support, bfloat16 is many times slower than float32.
        supports_bfloat16 = device.type != "cpu" or torch.cpu._is_avx512_bf16_supported()
        try:
            self.processor: Any = transformers.AutoProcessor.from_pretrained(
                settings.model, trust_remote_code=False
            )
            self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
                settings.model,
                dtype=torch.bfloat16 if supports_bfloat16 else torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
            )
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"cannot load the captioner {settings.model} ({str(error).strip().splitlines()[0][:200]}); "
                "check the connection, or give the directory of an image-to-text model with safetensors"
            ) from error
        self.model.to(device)
        self.input_text = self._build_input_text()
        self._processor_options = {}
        if self.model.config.model_type in ("idefics3", "smolvlm"):
            # By default, these processors upscale an image and split it into 17 tiles.
            size = self.processor.image_processor.max_image_size
            self._processor_options = {"do_image_splitting": False, "size": size}
            if device.type == "cpu":
                from data_prep.language import smolvlm_cpu

                smolvlm_cpu.optimize_for_cpu(self.model)

    def _build_input_text(self) -> str:
        if not self.processor.chat_template:
            return self.settings.prefix
        content = [{"type": "image"}, {"type": "text", "text": self.settings.prompt}]
        chat_text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
        )
        separator = " " if chat_text.endswith(":") else ""
        return f"{chat_text}{separator}{self.settings.prefix}".rstrip(" ")

    def load_image(self, blob: Blob) -> np.ndarray:
        pixels = images.read_image(blob, (_INPUT_SIZE, _INPUT_SIZE))
        return images.resize_image(pixels, images.limit_longer_side(pixels.shape, 2 * _INPUT_SIZE))

    def __call__(self, batch: list[np.ndarray]) -> list[str]:
        """Returns a one-sentence caption for each uint8 [H, W, 3] image."""
        pil_images = [Image.fromarray(pixels) for pixels in batch]
        inputs = self.processor(
            images=[[image] for image in pil_images] if self.processor.chat_template else pil_images,
            text=[self.input_text] * len(batch),
            padding=True,
            padding_side="left",
            return_tensors="pt",
            **self._processor_options,
        ).to(self.model.device, self.model.dtype)
        tokens = self.model.generate(
            **inputs, max_new_tokens=self.settings.max_new_tokens, do_sample=False, num_beams=1
        )
        if self.processor.chat_template and not self.model.config.is_encoder_decoder:
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        return list(
            map(self.extract_first_sentence, self.processor.batch_decode(tokens, skip_special_tokens=True))
        )

    def extract_first_sentence(self, text: str) -> str:
        """Removes the prefix from generated `text`, and everything after the first sentence."""
        text = re.sub(f"^{re.escape(self.settings.prefix)}", "", text.strip(), flags=re.IGNORECASE)
        return re.split(r"\.(?:\s|$)|\n", text.strip())[0].strip()
