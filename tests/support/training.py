"""Training components on the tiny backbone, built from settings without a config."""

import dataclasses

import jax

from data_prep.datasets import validation
from data_prep.importers import import_dataset
from data_prep.storage import files
from webseg_jax.engine import train_loop
from webseg_jax.engine.metrics import FILE
from webseg_jax.models import pretrained
from webseg_jax.settings import BackboneSettings, EngineSettings, HeadSettings, InputSettings, TrainSettings
from webseg_jax.stages import training

FROZEN_BACKBONE = BackboneSettings("tests.tiny:backbone", dtype="float32")
FINE_TUNED_BACKBONE = dataclasses.replace(FROZEN_BACKBONE, frozen=False, norm="sync")
# The batch of 6 is padded to 8 rows on four devices.
TRAIN_SETTINGS = TrainSettings(steps=6, batch_size=6, optimizer="sgd", learning_rate=0.01)
FROZEN_CONFIG = training.TrainingConfig(
    head=HeadSettings("light", width=8, dropout=0.1),
    input=InputSettings(size=48, mask_scale=2, views=((False, 1.0, 0), (True, 1.4, 0))),
    train=TRAIN_SETTINGS,
    loss_config={},
)
FINE_TUNED_CONFIG = dataclasses.replace(
    FROZEN_CONFIG, input=InputSettings(size=48, zoom=(0.6, 1.4), jitter=0.3)
)


def prepare_dataset(source_directory, output_directory):
    dataset = validation.add_content_digests(import_dataset(source_directory), keep_masks=True)
    return validation.validate_dataset(
        files.resolve_path(output_directory), dataset, classes=dataset.classes, keep_masks=True
    )


def build_components(dataset, frozen=False, engine=None, **train_changes):
    config = FROZEN_CONFIG if frozen else FINE_TUNED_CONFIG
    return training.build_training_components(
        (dataset,),
        pretrained.load_backbone_weights(FROZEN_BACKBONE if frozen else FINE_TUNED_BACKBONE),
        dataclasses.replace(config, train=dataclasses.replace(config.train, **train_changes)),
        engine or EngineSettings(),
    )


def run_training(components, directory, checkpoint_seconds=1e9, early_stopping=None):
    """Returns the trained variables, and the loss of every step."""
    engine = EngineSettings(log_every=1, checkpoint_seconds=checkpoint_seconds)
    variables = train_loop.run_train_loop(*components, directory, engine, "test", early_stopping)
    return variables, [row["loss"] for row in files.read_jsonl(directory / FILE)]


def load_host_batches(loader, first_step, last_step):
    with loader.open_batch_iterator(first_step, last_step, dict) as batches:
        return jax.device_get(list(batches))
