import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset
from data_prep.language import captions
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests.support.fake_downloads import encode_image, make_test_image


@pytest.fixture
def image_directory(tmp_directory):
    directory = tmp_directory / "album"
    for index in range(5):
        files.write_bytes(directory / "cat" / f"{index}.png", encode_image(make_test_image(index), "PNG"))
    files.write_bytes(directory / "cat" / "corrupt.png", b"corrupt")
    files.write_jsonl(tmp_directory / "captions.jsonl", [{"image": "album/cat/0.png", "caption": "existing"}])
    return directory


def test_caption_reuses_existing_captions_and_resumes(image_directory, tmp_directory, monkeypatch):
    batches = []

    class FileNameCaptioner:
        def __init__(self, settings):
            assert settings.max_new_tokens == 20

        def load_image(self, blob):
            return blob.path.rpartition("/")[2]

        def __call__(self, batch):
            batches.append(batch)
            if len(batches) == 2:
                raise KeyboardInterrupt
            return batch

    monkeypatch.setattr(captions, "Captioner", FileNameCaptioner)
    output_directory = tmp_directory / "output"
    with pytest.raises(KeyboardInterrupt):
        captions.caption(image_directory, output_directory, batch_size=2)
    dataset = captions.caption(image_directory, output_directory, batch_size=2, tokens=20, reuse=True)
    assert len(dataset.rejected_records) == 1
    assert len(batches) == 3 and batches[1] == batches[2]
    actual = {
        record.name: (record.caption, record.tags) for record in import_dataset(output_directory).records
    }
    assert actual == {f"cat/{i}.png": (f"{i}.png" if i else "existing", ("cat",)) for i in range(5)}
    # The first release used this cache directory for the default settings.
    assert (output_directory / "captions-6df994db4f74a20d").is_dir()


def test_caption_refuses_output_of_another_command(image_directory, tmp_directory):
    claim_output_directory(tmp_directory / "web", OutputKind.CRAWL)
    with pytest.raises(UserError, match="webseg crawl"):
        captions.caption(image_directory, tmp_directory / "web")
