import dataclasses

import jax
import numpy as np
import pytest

from data_prep.datasets import validation
from data_prep.imaging.transforms import View
from data_prep.importers import import_dataset
from tests import tiny
from tests.support.transfers import record_transfers
from webseg_jax.engine import devices, feature_cache, feature_store, input_provider
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.models import pretrained
from webseg_jax.settings import BackboneSettings, EngineSettings

VIEW = View((48, 48))


@pytest.fixture(scope="module")
def records(synthetic_data_directory):
    dataset = validation.add_content_digests(import_dataset(synthetic_data_directory / "train"), False)
    return list(map(validation.add_image_metadata, dataset.records))


@pytest.fixture(scope="module")
def weights():
    return pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone", dtype="float32"))


@pytest.fixture(scope="module")
def expected(records, weights):
    return list(InputProvider(weights).iterate_features(records, VIEW))


@pytest.fixture
def engine(tmp_directory):
    return EngineSettings(cache_dir=str(tmp_directory), inference_batch_size=2)


def load_features(weights, engine, records):
    input_provider.release_features()
    return list(InputProvider(weights, engine).iterate_features(records, VIEW))


def assert_features_close(actual, expected):
    tiny.assert_trees_close(actual, expected, rtol=2e-3, atol=2e-3)  # One float16 rounding step.


def test_cached_features_are_read_without_weights(records, weights, engine, expected):
    load_features(weights, engine, records)
    unreadable_weights = dataclasses.replace(weights, read=lambda: 1 / 0)
    assert_features_close(load_features(unreadable_weights, engine, records), expected)
    with pytest.raises(ZeroDivisionError):
        load_features(dataclasses.replace(unreadable_weights, digest="other"), engine, records)


def test_cache_key_includes_backbone_source(records, weights, engine, tmp_directory, monkeypatch):
    load_features(weights, engine, records)
    compute_fingerprint = input_provider.compute_fingerprint

    def compute_edited_fingerprint(values):
        edited = [tiny.TinyConvNet if v is input_provider.SegmentationNetwork else v for v in values]
        return compute_fingerprint(edited)

    monkeypatch.setattr(input_provider, "compute_fingerprint", compute_edited_fingerprint)
    load_features(weights, engine, records)
    assert len(list(tmp_directory.glob("*/*.features"))) == 2 * len(records)


def test_zeroed_cache_entry_is_recomputed(records, weights, engine, expected, tmp_directory):
    load_features(weights, engine, records)
    for entry in list(tmp_directory.glob("*/*.features"))[::2]:
        content = entry.read_bytes()
        entry.write_bytes(content[:-600] + bytes(500) + content[-100:])
    assert_features_close(load_features(weights, engine, records), expected)


def test_each_process_fills_only_its_part_of_the_cache(tmp_directory, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    cache = feature_cache.FeatureCache(str(tmp_directory), max_bytes=1000, backbone_key="")
    assert cache.count_storable(entry_count=100, entry_bytes=10) == 25


def test_features_are_computed_without_writable_cache(records, weights, expected, tmp_directory, monkeypatch):
    (tmp_directory / "file").write_bytes(b"")
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "file" / "cache"))
    assert_features_close(load_features(weights, EngineSettings(), records), expected)


def gather_resident_rows(resident_features):
    mesh = devices.make_mesh()
    specs = devices.BATCH_SHARDED
    gather = jax.shard_map(feature_store.gather_rows, mesh=mesh, in_specs=specs, out_specs=specs)
    batch = jax.device_get(jax.jit(gather)(resident_features.arrays, resident_features.row_indices[:, 0]))
    return [{name: array[row] for name, array in batch.items()} for row in range(len(batch["map"]))]


def test_resident_features_equal_host_features(records, weights, engine, expected, accelerator_pipeline):
    provider = InputProvider(weights, engine)
    with record_transfers() as transfers:
        first_features = provider.get_resident_features(records[:4], [VIEW])
        all_features = provider.get_resident_features(records[::-1], [VIEW])
    assert not [array for array in transfers.to_device if array.dtype == np.float16 and array.shape[0] > 1]
    assert_features_close(gather_resident_rows(all_features), expected[::-1])
    assert_features_close(gather_resident_rows(first_features), expected[:4])

    input_provider.release_features()  # The background writes have now filled the disk cache.
    provider = InputProvider(dataclasses.replace(weights, read=lambda: 1 / 0), engine)
    assert_features_close(gather_resident_rows(provider.get_resident_features(records, [VIEW])), expected)


def test_features_stream_when_they_exceed_device_memory(
    records, weights, engine, expected, accelerator_pipeline, single_device, monkeypatch
):
    monkeypatch.setattr(devices, "get_device_memory_bytes", lambda: 20_000)
    provider = InputProvider(weights, engine)
    assert provider.get_resident_features(records, [VIEW]) is None
    assert_features_close(list(provider.iterate_features(records, VIEW)), expected)
