"""A stage's fingerprint, split into named components so that a rerun can report which one changed."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from data_prep.datasets.dataset import Dataset
from data_prep.storage import files
from webseg_jax.fingerprint import compute_fingerprint, get_module_digests
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.segmenter import Segmenter

_SOURCE_PREFIX = "the source of "


@dataclasses.dataclass(frozen=True)
class StageFingerprint:
    components: dict[str, str]  # Maps the description of each component to its digest.

    @classmethod
    def from_call(
        cls, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "StageFingerprint":
        """Fingerprints `function(context, *args, **kwargs)`."""
        components = {"the function": files.hash_json(function.__qualname__)}
        components |= {_SOURCE_PREFIX + name: digest for name, digest in get_module_digests(function).items()}
        _, *arguments = inspect.signature(function).bind(None, *args, **kwargs).arguments.items()
        for name, value in arguments:
            components.update(_split_argument(name, value))
        return cls(components)

    @property
    def digest(self) -> str:
        return files.hash_json(self.components)[:16]

    def list_changes(self, earlier_components: Mapping[str, str]) -> list[str]:
        """Returns the components that differ, arguments first. A field replaces its parent argument."""
        changes = {name for name, _ in self.components.items() ^ earlier_components.items()}
        specific_changes = (
            name for name in changes if not any(other.startswith(f"{name}.") for other in changes)
        )
        return sorted(specific_changes, key=lambda name: (name.startswith(_SOURCE_PREFIX), name))


def _split_argument(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yields the digest of an argument, and of each field if it is a settings dataclass."""
    yield name, compute_fingerprint(value)
    if dataclasses.is_dataclass(value) and not isinstance(
        value, Dataset | Segmenter | BackboneWeights | type
    ):
        for field in dataclasses.fields(value):
            yield from _split_argument(f"{name}.{field.name}", getattr(value, field.name))
