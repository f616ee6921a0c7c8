import numpy as np
import pytest

from data_prep.datasets.class_names import parse_class_queries
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError
from data_prep.imaging.mask_decoding import MaskEncoding
from tests.support.dataset_files import make_blob, make_exif, make_noise


def read_mask(mask, image=None):
    image = image or make_blob(make_noise(0, (2, 3, 3)))
    record = Record("p", image, mask=make_blob(np.uint8(mask)), height=2, width=3)
    return Dataset(("background", "cat", "dog"), (record,)).read_mask(record)


def test_read_mask_rejects_values_outside_class_list():
    with pytest.raises(UserError, match=r"x\.png has the values 3, 9"):
        read_mask([[0, 9, 255], [1, 2, 3]])


def test_read_mask_rejects_wrong_shape():
    with pytest.raises(UserError, match="is 2 x 3 but its image p is 3 x 2"):
        read_mask(np.zeros((3, 2)))


def test_read_mask_rotates_mask_of_stored_pixels():
    expected = np.uint8([[0, 1, 2], [0, 0, 1]])
    image = make_blob(make_noise(0, (3, 2, 3)), "JPEG", exif=make_exif(6))
    np.testing.assert_array_equal(read_mask(np.ascontiguousarray(np.rot90(expected)), image), expected)


def test_rename_classes_applies_phrases_and_equivalent_names():
    classes = ("background", "puppies", "dog", "sofa", "cow")
    records = tuple(Record(name, make_blob(make_noise()), (name,)) for name in classes)
    renamed = Dataset(classes, records).rename_classes(parse_class_queries(["dog=puppy", "couch"]))
    assert renamed.classes == ("background", "dog", "dog", "couch", "cow")
    assert [record.tags[0] for record in renamed.records] == list(renamed.classes)


def test_filter_records_keeps_mask_encoding():
    dataset = Dataset(("background", "cat"), (), mask_encoding=MaskEncoding(is_255_foreground=True))
    assert dataset.filter_records(bool).mask_encoding.is_255_foreground
    assert dataset.fingerprint != Dataset(dataset.classes, ()).fingerprint
