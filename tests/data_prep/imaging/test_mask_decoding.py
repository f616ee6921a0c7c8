import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_prep.errors import UserError
from data_prep.imaging.mask_decoding import MaskEncoding, decode_mask
from data_prep.imaging.mask_detection import infer_mask_encoding
from data_prep.imaging.masks import PALETTE
from tests.support.dataset_files import make_blob, make_mask, make_noise

BINARY = make_mask((1, 1))
WHITE = BINARY * 255
COLOURS = np.uint8([[0, 0, 0], [231, 76, 140], [40, 190, 222]])
COLOUR_ENCODING = MaskEncoding(
    colours=tuple((tuple(colour), index) for index, colour in enumerate(COLOURS.tolist()))
)
GREY_ENCODING = MaskEncoding(values=((0, 0), (128, 1), (255, 2)))


def decode_masks(blobs, num_classes, encoding=None):
    encoding = infer_mask_encoding(blobs, num_classes, encoding or MaskEncoding())
    return [decode_mask(blob, num_classes, encoding) for blob in blobs]


def make_palette_image(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


def quantize(rgb):
    return Image.fromarray(rgb).convert("RGB").convert("P", palette=Image.Palette.ADAPTIVE)


def blur(pixels):
    return cv2.GaussianBlur(pixels, (3, 3), 0.5)


BINARY_FORMS = {
    "indices": lambda: make_blob(BINARY),
    "white": lambda: make_blob(WHITE),
    "white_rgb": lambda: make_blob(np.dstack([WHITE] * 3)),
    "white_16_bit": lambda: make_blob(BINARY.astype(np.uint16) * 65535),
    "one_bit": lambda: make_blob(BINARY > 0),
    "gif": lambda: make_blob(WHITE, "GIF"),
    "red": lambda: make_blob(BINARY[..., None] * np.uint8([255, 0, 0])),
    "jpeg": lambda: make_blob(WHITE, "JPEG", quality=60),
    "red_jpeg": lambda: make_blob(
        BINARY[..., None] * np.uint8([200, 0, 0]), "JPEG", quality=95, subsampling=0
    ),
    "anti_aliased": lambda: make_blob(blur(WHITE)),
    "adaptive_palette": lambda: make_blob(quantize(WHITE)),
    "adaptive_anti_aliased": lambda: make_blob(quantize(blur(WHITE))),
    "adaptive_red": lambda: make_blob(quantize(BINARY[..., None] * np.uint8([255, 0, 0]))),
    "index_palette": lambda: make_blob(make_palette_image(BINARY, [[255, 255, 255], [0, 0, 255]])),
    "black_on_transparent": lambda: make_blob(np.dstack([0 * WHITE] * 3 + [WHITE])),
    "grey_alpha": lambda: make_blob(np.dstack([0 * WHITE, blur(WHITE)])),
    "translucent": lambda: make_blob(BINARY[..., None] * np.uint8([0, 200, 0, 100])),
    "cutout": lambda: make_blob(np.dstack([make_noise(), WHITE])),
    "transparent_palette": lambda: make_blob(make_palette_image(1 - BINARY, [[0, 0, 0]] * 2), transparency=1),
}


@pytest.mark.parametrize("form", BINARY_FORMS)
def test_decode_mask_reads_one_class(form):
    np.testing.assert_array_equal(decode_masks([BINARY_FORMS[form]()], 2)[0], BINARY)


def test_decode_mask_reads_fully_transparent_white_as_background():
    assert not decode_masks([make_blob(np.full((4, 4, 4), [255, 255, 255, 0], np.uint8))], 2)[0].any()


def test_decode_mask_reads_mixed_forms_of_one_class():
    blobs = [BINARY_FORMS[form]() for form in ("one_bit", "one_bit", "jpeg", "white", "adaptive_palette")]
    np.testing.assert_array_equal(decode_masks(blobs, 2), [BINARY] * 5)


@pytest.mark.parametrize("stray_value", [1, 7, 100])
def test_decode_mask_ignores_stray_pixel(stray_value):
    mask = WHITE.copy()
    mask[0, 0] = stray_value
    np.testing.assert_array_equal(decode_masks([make_blob(mask), make_blob(WHITE)], 2), [BINARY] * 2)


def test_decode_mask_keeps_void_when_class_has_value_1():
    expected = [make_mask((1, 255))] * 2 + [make_mask((0, 255))] * 5
    np.testing.assert_array_equal(decode_masks(list(map(make_blob, expected)), 2), expected)


@given(st.permutations(range(3)), st.sampled_from(["voc", "listed", "grey"]))
def test_decode_mask_reads_reordered_palette_by_colour(order, kind):
    colours = {"voc": PALETTE[:3], "listed": COLOURS, "grey": np.repeat(np.arange(3)[:, None], 3, 1)}[kind]
    blob = make_blob(make_palette_image(np.argsort(order)[make_mask()], colours[list(order)]))
    np.testing.assert_array_equal(
        decode_masks([blob], 3, COLOUR_ENCODING if kind == "listed" else None)[0], make_mask()
    )


@pytest.mark.parametrize("palette", [COLOURS[::-1], np.zeros((3, 3)), [[0] * 3, [128] * 3, [255] * 3]])
def test_decode_mask_reads_other_palette_by_index(palette):
    expected = [make_mask(), make_mask((0, 2))]
    blobs = [make_blob(make_palette_image(mask, palette)) for mask in expected]
    np.testing.assert_array_equal(decode_masks(blobs, 3), expected)


def test_infer_mask_encoding_rejects_inconsistent_palettes():
    blobs = [make_blob(quantize(COLOURS[make_mask(values)])) for values in ((1, 2), (0, 2))]
    with pytest.raises(UserError, match=r"has palette index.*labelmap\.txt"):
        decode_masks(blobs, 3)


@pytest.mark.parametrize(
    ("blob", "encoding", "max_error_fraction"),
    [
        (make_blob(COLOURS[make_mask()]), COLOUR_ENCODING, 0),
        (make_blob(make_mask()), COLOUR_ENCODING, 0),
        (
            make_blob(np.dstack([COLOURS[make_mask()] + 255 * (1 - BINARY[..., None]), WHITE])),
            COLOUR_ENCODING,
            0,
        ),
        (make_blob(np.dstack([0 * WHITE, make_mask()])), None, 0),
        (make_blob(make_mask((128, 255))), GREY_ENCODING, 0),
        (make_blob(blur(COLOURS[make_mask()])), COLOUR_ENCODING, 0),
        (make_blob(COLOURS[make_mask()], "JPEG", quality=85), COLOUR_ENCODING, 0.01),
        (make_blob(make_mask((128, 255)), "JPEG", quality=85), GREY_ENCODING, 0.01),
    ],
)
def test_decode_mask_reads_several_classes(blob, encoding, max_error_fraction):
    assert (decode_masks([blob], 3, encoding)[0] != make_mask()).mean() <= max_error_fraction


def test_decode_mask_reads_voc_colours():
    colours = np.uint8([[[0, 0, 0], [128, 0, 0], [192, 128, 128], [0, 64, 128], [224, 224, 192]]])
    assert decode_masks([make_blob(colours)], 21)[0].tolist() == [[0, 1, 15, 20, 255]]


@pytest.mark.parametrize(
    ("blob", "num_classes", "message"),
    [
        (make_blob(np.uint8([[[255, 0, 1]]])), 21, "#ff0001"),
        (make_blob(COLOURS[make_mask()]), 3, "#28bede, #e74c8c"),
        (make_blob(COLOURS[make_mask()]), 2, "belong to no class"),
        (make_blob(make_mask((128, 255))), 2, "values 128"),
        (make_blob(make_noise(), "JPEG"), 2, "belong to no class"),
        (make_blob(make_mask(), "JPEG", quality=95), 3, "lossy"),
        (make_blob(BINARY, "JPEG", quality=100), 2, "lossy"),
        (make_blob(make_mask().astype(np.uint16) * 300), 3, "from 0 to 600"),
        (BINARY_FORMS["black_on_transparent"](), 3, "alpha channel"),
    ],
)
def test_decode_mask_rejects_ambiguous_file(blob, num_classes, message):
    with pytest.raises(UserError, match=message):
        decode_masks([blob], num_classes)


def test_decode_mask_does_not_read_blend_as_third_class():
    values = make_mask((255, 128))
    values[3, 2:14] = 130
    expected = make_mask((2, 1))
    expected[3, 2:14] = 2
    np.testing.assert_array_equal(decode_masks([make_blob(values)], 3, GREY_ENCODING)[0], expected)
