"""The settings of the captioner. Field names are config keys (`captioner.KEY`)."""

import dataclasses

from data_prep.errors import require


@dataclasses.dataclass(frozen=True)
class CaptionSettings:
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"  # A Hugging Face repository or a local directory.
    prompt: str = "Describe this image in one short sentence."  # For a model with a chat template.
    prefix: str = "An image of"  # The forced start of the generated text. It is not part of the caption.
    max_new_tokens: int = 20
    batch_size: int = 64
    reuse_existing: bool = True  # Whether to keep the captions that the dataset already has.

    def __post_init__(self) -> None:
        require(self.max_new_tokens > 0, f"the token limit is {self.max_new_tokens}; use 1 or more")
        require(self.batch_size > 0, f"batch_size is {self.batch_size}; use 1 or more")
