import numpy as np
import pytest

from data_prep.errors import UserError
from tests.support import tiny_clip
from webseg_jax.stages.text_prior import COMPETING_PHRASES, PriorSettings, TextPrior, assign_competitors


def test_assign_competitors_merges_similar_scenery_but_not_similar_objects():
    count = len(COMPETING_PHRASES)
    embeddings = np.eye(count + 1)
    street, sheep, airplane = map(COMPETING_PHRASES.index, ("street", "sheep", "airplane"))
    cosines = np.array([[0.6], [0.6], [0.9]])
    classes = cosines * embeddings[[street, sheep, airplane]] + np.sqrt(1 - cosines**2) * embeddings[-1]
    shared_component = np.full(count + 1, 3.0)
    indices = assign_competitors(
        classes + shared_component, embeddings[:-1] + shared_component, np.arange(1, 4)
    )
    assert {index: indices[index] for index in np.flatnonzero(indices)} == {street: 1, airplane: 3}


def test_fingerprint_depends_on_weights_and_phrases_but_not_on_path(tmp_directory):
    def get_fingerprint(directory_name, phrases):
        return TextPrior(PriorSettings(weights=str(tmp_directory / directory_name)), phrases).fingerprint

    for name in ("first", "copy", "edited"):
        (tmp_directory / name).mkdir()
        tiny_clip.write_tiny_clip(tmp_directory / name)
    (tmp_directory / "edited/open_clip_model.safetensors").write_bytes(b"other")
    expected = get_fingerprint("first", [("cat",)])
    assert get_fingerprint("copy", [("cat",)]) == expected
    assert expected not in (
        get_fingerprint("edited", [("cat",)]),
        get_fingerprint("first", [("cat", "kitten")]),
    )
    with pytest.raises(UserError, match=r"set prior\.weights to a directory"):
        get_fingerprint("missing", [("cat",)])
