"""The first argument of every stage function."""

import dataclasses

from etils import epath

from webseg_jax.settings import EngineSettings


@dataclasses.dataclass(frozen=True)
class StageContext:
    name: str
    directory: epath.Path  # For the stage's files. It may hold the partial output of an interrupted run.
    engine: EngineSettings
