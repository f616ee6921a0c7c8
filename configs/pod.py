"""Any config with a batch for many chips: `pod:CHIPS,CONFIG[:ARGS]`.

    webseg learn --distributed --config pod:64,bootstrap:resnet50 --data gs://B/voc@train_aug \\
        --source folder:gs://B/web --workdir gs://B/run

Each chip gets four images. docs/pods.md says how the learning rate and the schedule follow. Not run on a pod.
"""

from ml_collections import ConfigDict

from data_prep.errors import require
from webseg_jax.config import load_config


def get_config(arguments: str = "8,fast") -> ConfigDict:
    chip_count, _, name = arguments.partition(",")
    require(
        chip_count.isdecimal() and int(chip_count) > 0,
        f"{chip_count!r} is not a number of chips; write pod:64,fast",
    )
    return load_config(
        name or "fast", {"batch_size": 4 * int(chip_count), "engine.workers": 16, "engine.cache_gb": 500.0}
    )
