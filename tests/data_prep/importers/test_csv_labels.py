import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.errors import UserError
from data_prep.importers import import_dataset, import_images
from tests.support.dataset_files import get_skipped, get_tags, write_files, write_images

EXPECTED_TAGS = {"images/a.png": ["cat", "dog"], "images/b.png": ["cat"], "images/c.png": []}


def read_tag_column(directory, cells):
    rows = "".join(f"{index}.jpg,{cell}\n" for index, cell in enumerate(cells))
    write_files(directory, {"labels.csv": f"image,tags\n{rows}"})
    return import_dataset(directory).classes[1:]


@pytest.mark.parametrize(
    "text",
    [
        "image,labels\nimages/a.png,cat;dog\nimages/b.png,cat\nimages/c.png,\n",
        "\ufeffMy photos;\r\n\r\nImage ; Labels\r\nimages\\a.png;cat;dog\r\n;\r\nB.PNG; CAT \r\nc;\r\n",
        'tags\tfilename\n"cat, dog"\ta.png\ncat\tb.png\n\tc.png\n',
        "file,cat,dog\na,1,1\nb,1,0\nc,0,0\n",
        'file;cat;dog;Remarks\na;1.0E+00;yes;blurred\nb;1,0;;\nc;0;FALSE;"old; redo"\n',
        "id,image,label\n1,a.png,cat\n2,a.png,dog\n3,b.png,cat\n4,c.png,background\n",
        "image,label 1,label 2\na,cat,dog\nb,,cat\nc,,\n",
        "image,label,class\na,0,cat;dog\nb,1,cat\nc,2,\n",
        'image,labels\nC:\\Users\\me\\images\\a.png,"cat\ndog"\n/old/b.png,cat\nc,\n',
        "file,split,cat,dog\na,train,1,1\nb,val,1,0\nc,val,0,0\n",
    ],
)
def test_read_csv_dataset_accepts_spreadsheet_variants(tmp_directory, text):
    write_images(tmp_directory, *EXPECTED_TAGS)
    write_files(tmp_directory, {"Labels.csv": text})
    assert get_tags(import_dataset(tmp_directory)) == EXPECTED_TAGS


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.csv", "train.csv", "train_labels.tsv"])
def test_read_csv_dataset_finds_usual_file_names(tmp_directory, name):
    write_images(tmp_directory, *EXPECTED_TAGS)
    write_files(tmp_directory, {name: "filename, cat, dog\na.png, 1, 1\nb.png, 1, 0\nc.png, 0, 0"})
    assert get_tags(import_dataset(tmp_directory)) == EXPECTED_TAGS


@given(
    st.lists(st.sets(st.sampled_from(["cat", "potted plant", "café"])), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_read_csv_dataset_inverts_csv_writer(tmp_path_factory, tag_sets, separator):
    text = io.StringIO()
    rows = [(f"{index},;.jpg", ";".join(sorted(tags))) for index, tags in enumerate(tag_sets)]
    csv.writer(text, delimiter=separator).writerows([("image", "labels"), *rows])
    root = tmp_path_factory.mktemp("table")
    write_files(root, {"labels.csv": text.getvalue()})
    assert [set(record.tags) for record in import_dataset(root).records] == tag_sets


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["cat", "dog", "cat dog"], ("cat", "dog")),
        (["cat", "cat dog", "dog cow", "cow"], ("cat", "cow", "dog")),
        (["haze bare_ground", "clear bare_ground road"], ("bare_ground", "clear", "haze", "road")),
        (["dog", "hot dog", "potted plant"], ("dog", "hot dog", "potted plant")),
        (["red car", "red bus", "blue car", "blue bus"], ("blue bus", "blue car", "red bus", "red car")),
        (["orange", "juice", "orange juice;cup"], ("cup", "juice", "orange", "orange juice")),
    ],
)
def test_read_csv_dataset_splits_at_spaces_only_when_words_recur(tmp_directory, cells, expected):
    assert read_tag_column(tmp_directory, cells) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\n", "no header"),
        ("image,labels\n", "has no rows"),
        ("image,location,animal\nx/a.png,home,cat\n", "call the one with the tags"),
        ("ImageId,EncodedPixels\nx/a.png,3 4 9 2\n", "call the one with the tags"),
        ("image,cat\nx/a.png,1\ny/a.png,N/A\n", "has 'N/A' under cat"),
        ("image,notes\nx/a.png,old\n", "add one called `labels`"),
        ("image,labels\na.png,cat\n", "may be x/a.png, y/a.png"),
        ("image,labels,notes\nx/a.png,cat,dog,old\n", "more cells than columns"),
        ('image,labels\nx/a.png,"cat\ny/a.png,dog\n', "unclosed quote before 'cat'"),
        ('image,labels\nx/a.png,"cat\ny/a.png,"dog"\n', "unclosed quote before 'cat'"),
        ("image,labels\n1,cat\n2,dog\n3,cat dog\n4,potted plant\n", "one tag or several"),
    ],
)
def test_read_csv_dataset_rejects_ambiguous_table(tmp_directory, text, message):
    write_images(tmp_directory, "x/a.png", "y/a.png")
    write_files(tmp_directory, {"labels.csv": text})
    with pytest.raises(UserError, match=message):
        import_dataset(tmp_directory)


@pytest.mark.parametrize(
    "contents",
    [
        {"metadata.csv": "file_name,label,split\na.png,cat,train\nb.png,dog,Validation\n"},
        {"labels.csv": "image,label\ntrain/a.png,cat\nval/b.png,dog\n"},
        {"train.csv": "image,label\na,cat\n", "valid.csv": "image,label\nb,dog\n"},
    ],
)
def test_read_csv_dataset_selects_split(tmp_directory, contents):
    write_images(tmp_directory, "train/a.png", "val/b.png")
    write_files(tmp_directory, contents)
    dataset = import_dataset(f"{tmp_directory}@val")
    assert get_tags(dataset) == {"val/b.png": ["dog"]}
    assert not dataset.skipped_files
    with pytest.raises(UserError, match="no split 'test'"):
        import_dataset(f"{tmp_directory}@test")


def test_read_csv_dataset_accepts_class_called_note(tmp_directory):
    write_images(tmp_directory, "a.png", "b.png")
    write_files(tmp_directory, {"labels.csv": "image,coin,note\na.png,1,0\nb.png,0,1\n"})
    assert get_tags(import_dataset(tmp_directory)) == {"a.png": ["coin"], "b.png": ["note"]}


def test_read_csv_dataset_reports_unlisted_images(tmp_directory):
    write_images(tmp_directory, "cat/1.png", "dog/2.png")
    write_files(tmp_directory, {"labels.csv": "image,labels\ncat/1.png,cat\ncat/2.png,cat\n"})
    assert get_skipped(import_dataset(tmp_directory)) == {"dog/2.png": "not listed in labels.csv"}
    assert "dog/2.png" in get_tags(import_images(tmp_directory))
