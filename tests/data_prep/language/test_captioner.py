import importlib.util

import pytest

from data_prep.errors import UserError
from data_prep.language.captioner import Captioner, select_device_index
from data_prep.language.settings import CaptionSettings


@pytest.mark.parametrize(
    ("device_count", "expected_indices"), [(4, [0, 1, 2, 3]), (2, [0, 1, 0, 1]), (1, [0, 0, 0, 0])]
)
def test_select_device_index_distributes_slurm_tasks(monkeypatch, device_count, expected_indices):
    for local_rank, expected_index in enumerate(expected_indices):
        monkeypatch.setenv("SLURM_LOCALID", str(local_rank))
        assert select_device_index(device_count) == expected_index


def test_captioner_without_dependencies_names_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=r'pip install ".\[caption\]"'):
        Captioner(CaptionSettings())
