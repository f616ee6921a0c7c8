import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset
from tests.support.dataset_files import assert_single_mask, make_mask, make_noise, write_files

COLOUR_MASK = np.uint8([[0, 0, 0], [231, 76, 140], [40, 190, 222]])[make_mask()]


@pytest.mark.parametrize(
    ("name", "text", "mask"),
    [
        ("class_names.txt", "_background_\nkite\nboot", make_mask()),
        ("labels.txt", "__ignore__\n_background_\nkite\nboot\n", make_mask()),
        ("classes.txt", "kite\nboot\nbackground\n", (make_mask() + 2) % 3),
        ("classes.txt", "0 background\n1: kite\n2 boot\n", make_mask()),
        (
            "labelmap.txt",
            "# label:color_rgb\nkite:231,76,140::\nbackground:0,0,0::\nboot:40,190,222::\n",
            COLOUR_MASK,
        ),
        ("labelmap.txt", "kite:231, 76, 140\nboot:40, 190, 222\nignored:9,9,99\n", COLOUR_MASK),
        ("label_colors.txt", "231 76 140 kite\n40 190 222 boot\n", COLOUR_MASK),
        ("_classes.csv", "Pixel Value, Class\n0, background\n1, kite\n2, boot", make_mask()),
        ("_classes.csv", "Pixel Value;Class\n255;boot\n128;kite\n", make_mask((128, 255))),
        ("class_dict.csv", "name,r,g,b\nkite,231,76,140\nboot,40,190,222\nunlabeled,0,0,0\n", COLOUR_MASK),
    ],
)
def test_read_class_list_names_values_and_colours(tmp_directory, name, text, mask):
    write_files(tmp_directory, {name: text, "images/a.jpg": make_noise(), "masks/a.png": mask})
    assert_single_mask(tmp_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kite\nboot\n", "must start with the line `background`"),
        ("background\nkite\nKite\n", "names a class twice"),
        ("kite:1,2,3::\nboot:1,2,3::\n", "colour twice"),
        ("kite:1,2,3::\nboot:1,2::\n", "invalid line 'boot"),
        ("", "is empty"),
    ],
)
def test_read_class_list_rejects_ambiguous_list(tmp_directory, text, message):
    write_files(
        tmp_directory, {"classes.txt": text, "images/a.jpg": make_noise(), "masks/a.png": make_mask()}
    )
    with pytest.raises(UserError, match=message):
        import_dataset(tmp_directory)
