"""The loader, the step and the loop together, on the tiny backbone."""

import dataclasses
import logging
import signal

import jax
import numpy as np
import pytest
from etils import epath

from data_prep.errors import UserError
from data_prep.imaging import masks
from tests import tiny
from tests.support.training import (
    FINE_TUNED_BACKBONE,
    FINE_TUNED_CONFIG,
    TRAIN_SETTINGS,
    build_components,
    load_host_batches,
    prepare_dataset,
    run_training,
)
from webseg_jax.engine import devices, train_loop
from webseg_jax.engine.checkpoints import CheckpointManager
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.engine.train_step import RESIDENT_FEATURES_KEY, TrainStep
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head
from webseg_jax.objectives import OBJECTIVES
from webseg_jax.paths import CHECKPOINTS_DIRECTORY
from webseg_jax.settings import EngineSettings, HeadSettings
from webseg_jax.stages import training

needs_four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs the four CPU devices")
HEADS_BY_OBJECTIVE = {
    "classification": HeadSettings("lightcam", width=8, dropout=0.5),
    "sec": HeadSettings("hidden", width=8, dropout=0.5),
    "segmentation": HeadSettings("hidden", width=8, dropout=0.1, global_width=8),
    "sigmoid": HeadSettings("deeplab3", width=8),
    "wilson": HeadSettings("light", width=8, localizer=(8, 3)),
    "graft": HeadSettings("light", width=8),
}


@pytest.fixture(scope="module")
def dataset(synthetic_data_directory, tmp_path_factory):
    return prepare_dataset(synthetic_data_directory / "train", tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="module")
def fine_tuned_result(dataset, tmp_path_factory):
    """The variables and losses of an uninterrupted run on the CPU pipeline."""
    return run_training(build_components(dataset), epath.Path(tmp_path_factory.mktemp("fine_tuned")))


@pytest.fixture(scope="module")
def frozen_result(dataset, tmp_path_factory):
    return run_training(build_components(dataset, frozen=True), epath.Path(tmp_path_factory.mktemp("frozen")))


@pytest.fixture
def accelerator_pipeline(monkeypatch):
    monkeypatch.setenv("WEBSEG_ACCELERATOR_PIPELINE", "1")


@pytest.fixture
def sigterm_handler():
    """With a handler that returns, a deferred SIGTERM ends the loop with KeyboardInterrupt."""
    original_handler = signal.signal(signal.SIGTERM, lambda *_: None)
    yield
    signal.signal(signal.SIGTERM, original_handler)


def run_until_sigterm(components, directory, signal_step, stop_early=False):
    def send_sigterm(step, _variables):
        signal.raise_signal(signal.SIGTERM)
        return stop_early

    with pytest.raises(KeyboardInterrupt):
        run_training(components, directory, early_stopping=(signal_step, send_sigterm))
    assert [path.name for path in (directory / CHECKPOINTS_DIRECTORY).iterdir()] == [str(signal_step)]


def compute_first_step_metrics(components):
    step, variables, loader = components
    state = step.create_replicated_state(variables)
    batch = step.shard_batch(load_host_batches(loader, 0, 1)[0])
    assert "all-gather" not in step.compile(state, batch).as_text()
    return jax.device_get(step(state, batch)[1])


def build_objective_components(dataset, objective, device_count, engine=None, backbone=None, **train_changes):
    head = HEADS_BY_OBJECTIVE[objective]
    train = dataclasses.replace(TRAIN_SETTINGS, objective=objective, **train_changes)
    config = dataclasses.replace(FINE_TUNED_CONFIG, head=head, train=train)
    if backbone:  # The head's batch norm would see one micro-batch at a time.
        config = dataclasses.replace(config, head=HEADS_BY_OBJECTIVE["sec"])
    initial_model = pretrained.load_backbone_weights(backbone or FINE_TUNED_BACKBONE)
    if objective in ("wilson", "graft"):
        old_classes = dataset.classes[:-2]
        head_variables = initialize_head(
            SegmentationNetwork(FINE_TUNED_BACKBONE, head, len(old_classes)), 48, 0
        )
        initial_model = training.build_segmenter(old_classes, initial_model, config, head_variables)
    streams = (dataset,) * (2 if objective == "wilson" else 1)
    mesh = devices.make_mesh(jax.devices()[:device_count])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "make_mesh", lambda: mesh)
        return training.build_training_components(streams, initial_model, config, engine or EngineSettings())


@needs_four_devices
def test_train_loop_result_is_equal_on_one_device(dataset, fine_tuned_result, single_device, tmp_directory):
    """With dropout, synchronized batch norm, and padding on four devices."""
    _, losses = result = run_training(build_components(dataset), tmp_directory)
    assert losses[-1] < losses[0]
    tiny.assert_trees_close(result, fine_tuned_result, rtol=1e-3, atol=1e-4)


def test_train_loop_result_is_equal_under_pmap(dataset, fine_tuned_result, tmp_directory):
    result = run_training(build_components(dataset, engine=EngineSettings(parallel="pmap")), tmp_directory)
    tiny.assert_trees_close(result, fine_tuned_result, rtol=1e-3, atol=1e-4)


@needs_four_devices
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("parallel", ["shard_map", pytest.param("pmap", marks=pytest.mark.slow)])
def test_objective_metrics_are_equal_on_one_and_four_devices(dataset, objective, parallel):
    expected = compute_first_step_metrics(build_objective_components(dataset, objective, 1))
    components = build_objective_components(dataset, objective, 4, EngineSettings(parallel=parallel))
    tiny.assert_trees_close(compute_first_step_metrics(components), expected, rtol=2e-3, atol=1e-6)


@pytest.mark.slow
@needs_four_devices
def test_accumulation_and_remat_do_not_change_metrics(dataset):
    backbone = dataclasses.replace(FINE_TUNED_BACKBONE, name="resnet18", weights="random", norm="frozen")
    expected = compute_first_step_metrics(
        build_objective_components(dataset, "segmentation", 1, None, backbone)
    )
    components = build_objective_components(
        dataset, "segmentation", 4, EngineSettings(remat=True), backbone, accumulate=3
    )
    tiny.assert_trees_close(compute_first_step_metrics(components), expected, rtol=2e-3)
    function, arguments = components.build_program(components.step.mesh)
    assert "optimization_barrier" in function.lower(*arguments).as_text()


@pytest.mark.parametrize("parallel", ["shard_map", "pmap"])
def test_train_step_compiles_once_and_donates_without_transfers(dataset, parallel, caplog):
    step, variables, loader = build_components(dataset, engine=EngineSettings(parallel=parallel))
    state = initial_state = step.create_replicated_state(variables)
    batches = [step.shard_batch(batch) for batch in load_host_batches(loader, 0, 3)]
    assert batches[0]["image"].dtype == np.uint8
    with jax.log_compiles(), caplog.at_level(logging.WARNING), jax.transfer_guard("disallow"):
        for batch in batches:
            state, _ = step(state, batch)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(initial_state["params"]))


@needs_four_devices
def test_build_training_components_warns_when_most_devices_get_only_padding(dataset, caplog):
    build_components(dataset, batch_size=1)
    assert "only padding; use --config pod:4" in caplog.text


def test_loader_batches_depend_only_on_seed_and_step(dataset):
    batches = load_host_batches(build_components(dataset).loader, 0, 4)
    worker_loader = build_components(dataset, engine=EngineSettings(workers=2)).loader
    tiny.assert_trees_close(load_host_batches(worker_loader, 2, 4), batches[2:], rtol=0)
    (other_seed_batch,) = load_host_batches(build_components(dataset, seed=1).loader, 0, 1)
    assert (other_seed_batch["image"] != batches[0]["image"]).any()
    epoch_tags = np.concatenate([batch["tags"][batch["weight"] > 0] for batch in batches[:2]])
    assert sorted(epoch_tags.tolist()) == sorted(dataset.build_tag_matrix().tolist())


def test_loader_batches_do_not_depend_on_feature_cache(dataset, tmp_directory):
    def load_batches(**engine_changes):
        engine = EngineSettings(cache_dir=str(tmp_directory), **engine_changes)
        return load_host_batches(build_components(dataset, frozen=True, engine=engine).loader, 0, 4)

    expected = load_batches(cache_gb=0)
    assert not list(tmp_directory.glob("*/*"))
    tiny.assert_trees_close(load_batches(cache_gb=2e-5), expected, rtol=0)
    assert 0 < len(list(tmp_directory.glob("*/*"))) < 24
    tiny.assert_trees_close(load_batches(), expected, rtol=0)
    entries = list(tmp_directory.glob("*/*"))
    assert len(entries) == 24
    for entry in entries[::2]:
        entry.write_bytes(entry.read_bytes()[:-9])
    tiny.assert_trees_close(load_batches(), expected, rtol=0)


def test_loader_transfers_only_indices_and_labels_for_resident_features(
    dataset, accelerator_pipeline, monkeypatch
):
    decoded_masks = []
    read_mask = masks.read_mask
    monkeypatch.setattr(masks, "read_mask", lambda blob: decoded_masks.append(blob) or read_mask(blob))
    transferred_keys = set()
    loader = build_components(dataset, frozen=True).loader
    with loader.open_batch_iterator(0, 6, lambda batch: transferred_keys.update(batch) or batch) as batches:
        assert all(RESIDENT_FEATURES_KEY in batch for batch in batches)
    assert transferred_keys - {"is_active"} == {"feature_row", "mask", "tags", "second", "weight"}
    assert len(decoded_masks) == len(dataset)


def test_train_loop_resumes_inside_a_dispatch_with_resident_features(
    dataset, frozen_result, accelerator_pipeline, sigterm_handler, tmp_directory
):
    """The dispatches end at steps 2 and 3, and after resuming at steps 5 and 6."""
    components = build_components(dataset, frozen=True, engine=EngineSettings(steps_per_dispatch=2))
    run_until_sigterm(components, tmp_directory, signal_step=3)
    tiny.assert_trees_close(run_training(components, tmp_directory), frozen_result, rtol=1e-3, atol=1e-4)


def test_train_loop_with_resident_features_is_equal_on_one_device(
    dataset, frozen_result, accelerator_pipeline, single_device, tmp_directory
):
    result = run_training(build_components(dataset, frozen=True), tmp_directory)
    tiny.assert_trees_close(result, frozen_result, rtol=1e-3, atol=1e-4)


def test_train_loop_streams_features_that_exceed_device_memory(
    dataset, frozen_result, accelerator_pipeline, monkeypatch, tmp_directory
):
    monkeypatch.setattr(InputProvider, "get_resident_features", lambda *_: None)
    result = run_training(build_components(dataset, frozen=True), tmp_directory)
    tiny.assert_trees_close(result, frozen_result, rtol=1e-3, atol=1e-4)


def test_train_loop_with_device_augmentation_matches_host_augmentation(
    dataset, fine_tuned_result, accelerator_pipeline, tmp_directory
):
    components = build_components(dataset)
    assert "window" in components.loader.describe_batch(components.step.mesh)
    tiny.assert_trees_close(run_training(components, tmp_directory), fine_tuned_result, rtol=1e-2, atol=2e-3)


def test_train_loop_never_checkpoints_non_finite_state(dataset, accelerator_pipeline, tmp_directory):
    components = build_components(
        dataset, objective="tests.tiny:nan_objective", steps=40, optimizer="adamw", learning_rate=3e-3
    )
    engine = EngineSettings(log_every=100, checkpoint_seconds=0)
    with pytest.raises(UserError, match="not finite at step"):
        train_loop.run_train_loop(*components, tmp_directory, engine, "test")
    initial_state = components.step.create_state(components.variables)
    step, state = CheckpointManager(tmp_directory / CHECKPOINTS_DIRECTORY).restore(initial_state)
    assert step > 1
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_train_loop_resumes_from_previous_checkpoint_when_latest_is_corrupt(
    dataset, fine_tuned_result, tmp_directory
):
    components = build_components(dataset)
    run_training(components, tmp_directory, checkpoint_seconds=0)
    (tmp_directory / CHECKPOINTS_DIRECTORY / "5" / "manifest.ocdbt").write_bytes(b"truncated")
    tiny.assert_trees_close(run_training(components, tmp_directory), fine_tuned_result, rtol=0)
    assert len(list(tmp_directory.glob("tensorboard/events.*"))) == 2


def test_train_loop_keeps_result_after_sigterm_during_last_step(
    dataset, fine_tuned_result, sigterm_handler, tmp_directory, monkeypatch
):
    components = build_components(dataset)
    run_until_sigterm(components, tmp_directory, signal_step=TRAIN_SETTINGS.steps)
    monkeypatch.delattr(TrainStep, "__call__")
    tiny.assert_trees_close(run_training(components, tmp_directory), fine_tuned_result, rtol=0)


def test_train_loop_stops_at_the_same_early_step_after_sigterm(dataset, sigterm_handler, tmp_directory):
    components = build_components(dataset)
    run_until_sigterm(components, tmp_directory, signal_step=2, stop_early=True)
    _, losses = run_training(components, tmp_directory, early_stopping=(2, lambda *_: True))
    assert len(losses) == 2
