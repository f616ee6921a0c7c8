"""The settings of a crawl. Field names are config keys (`crawl.KEY`) and keyword arguments of `crawl`."""

import dataclasses

from data_prep.crawl import licences
from data_prep.errors import require


@dataclasses.dataclass(frozen=True)
class CrawlSettings:
    per_class: int = 120  # Images to download for each class.
    expand: bool = True  # Whether to search for synonyms and hyponyms when the class's phrases are exhausted.
    licences: tuple[str, ...] = ()  # Codes such as "by", or "commercial" and "modification". () allows any.
    explicit_filter: bool = True  # Whether an image-text model rejects explicit images from search services.
    explicit_filter_weights: str = ""  # A hub repository or local directory. "" selects the default model.
    explicit_prompts: tuple[str, ...] = ()  # Descriptions of images to reject. () selects the built-in ones.
    side: int = 1024  # Maximum longer side of a stored image, in pixels. Larger images are downscaled.
    min_image_size: int = 48  # Minimum shorter side, in pixels.
    max_megabytes: float = 25.0
    max_megapixels: float = 64.0
    deadline: float = 30.0  # Timeout for one file, including redirects, in seconds.
    # Limits per host. 0 disables a limit, which is intended for the user's own servers.
    connections: int = 2
    rate: float = 8.0  # Requests per second.
    megabits: float = 24.0  # Per second.
    concurrency: int = 192  # Downloads in flight, over all hosts.
    patience: float = 90.0  # Maximum Retry-After to wait for, in seconds. A longer one suspends the host.

    def __post_init__(self) -> None:
        for key in ("per_class", "side", "max_megabytes", "max_megapixels", "deadline", "concurrency"):
            require(getattr(self, key) > 0, f"{key} is {getattr(self, key)}; use a number above 0")
        for key in ("connections", "rate", "megabits"):
            require(getattr(self, key) >= 0, f"{key} is {getattr(self, key)}; use 0 or more")
        licences.resolve_allowed_licences(self.licences)
