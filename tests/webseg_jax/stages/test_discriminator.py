import numpy as np
import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError
from data_prep.storage.files import Blob
from webseg_jax.settings import EngineSettings
from webseg_jax.stages import discriminator
from webseg_jax.stages.context import StageContext


def test_filter_by_domain_score_applies_maximum_and_minimum_per_class(monkeypatch, tmp_directory):
    logits = {"cat": [1, 5, 3, 4, 2], "dog": [-1, -4, -2], "cow": [2, 1, 3, -1]}
    records = tuple(
        Record(f"{name}{logit}", Blob(""), (name,)) for name, values in logits.items() for logit in values
    )
    monkeypatch.setattr(discriminator, "compute_domain_logits", lambda *_: np.concatenate([*logits.values()]))
    filtered = discriminator.filter_by_domain_score(
        StageContext("domain-filter", tmp_directory, EngineSettings()),
        Dataset(("background", *logits), records),
        model=None,
        view=None,
        settings=discriminator.DiscriminatorSettings(max_images_per_class=4, min_keep_fraction=0.5),
    )
    assert {record.name: record.rejection_reason[:6] for record in filtered.rejected_records} == {
        "cat1": "rank 5",
        "dog-4": "rank 3",
        "cow-1": "rank 4",
    }


def test_discriminator_settings_error_names_the_invalid_key():
    with pytest.raises(UserError, match="eval_interval_steps must be at least 1, got 0"):
        discriminator.DiscriminatorSettings(eval_interval_steps=0)
