import itertools

import pytest

from data_prep.errors import UserError
from tests.support import colour_scenes
from tests.support.colour_scenes import compute_class_iou, create_prior
from webseg_jax.settings import EngineSettings
from webseg_jax.stages import seeds
from webseg_jax.stages.class_detection import TagPredictionSettings
from webseg_jax.stages.context import StageContext

MIN_IOU = 0.7  # The border of a 16 px square is void, which limits its IoU to about 0.75.
CONTENTS = [(*sky, name) for _, sky, name in itertools.product(range(5), [(), ("sky",)], ["ball", "box"])]


@pytest.fixture
def generate_masks(tmp_directory):
    def generate(dataset, prior, **options):
        return seeds.generate_seed_masks(
            StageContext("seeds", tmp_directory / "stage", EngineSettings()),
            dataset,
            colour_scenes.WEIGHTS,
            prior,
            size=colour_scenes.SIZE,
            settings=seeds.SeedSettings(),
            **options,
        )

    return generate


@pytest.mark.parametrize("has_prior", [False, True])
def test_generate_seed_masks_finds_stuff_and_objects_with_meaningless_names(
    has_prior, generate_masks, tmp_directory
):
    aliases = {"sky": "a1", "ball": "b2", "box": "c3"}
    tags = [tuple(map(aliases.get, names)) for names in CONTENTS]
    dataset, true_masks = colour_scenes.write_scenes(tmp_directory, aliases.values(), CONTENTS, tags)
    result = generate_masks(dataset, create_prior(list(aliases.values())) if has_prior else None)
    assert [record.tags for record in result.records] == tags
    for name, alias in aliases.items():
        assert compute_class_iou(result, true_masks, alias, name) > MIN_IOU


def test_generate_seed_masks_tags_unlabelled_images_from_names(generate_masks, tmp_directory):
    classes = ["sky", "ball", "cone"]
    dataset, true_masks = colour_scenes.write_scenes(tmp_directory, classes, CONTENTS, [None] * len(CONTENTS))
    result = generate_masks(dataset, create_prior(classes), class_count_threshold=8)
    expected_tags = [tuple(name for name in names if name in classes) or None for names in CONTENTS]
    assert [record.tags for record in result.records] == expected_tags
    assert all(compute_class_iou(result, true_masks, name, name) > MIN_IOU for name in ("sky", "ball"))
    with pytest.raises(UserError, match="found no image of cone;"):
        seeds.require_detected_classes(result, classes)


@pytest.mark.parametrize("name", ["ball", "sky"])
@pytest.mark.parametrize("has_prior", [False, True])
def test_generate_seed_masks_needs_prior_for_single_class_beside_salient_object(
    name, has_prior, generate_masks, tmp_directory
):
    contents = [("sky", "ball", "box")] * 8
    dataset, true_masks = colour_scenes.write_scenes(tmp_directory, [name], contents, [(name,)] * 8)
    result = generate_masks(dataset, create_prior([name]) if has_prior else None, class_count_threshold=8)
    assert (compute_class_iou(result, true_masks, name, name) > MIN_IOU) == has_prior


@pytest.mark.parametrize("completes_web_tags", [False, True])
def test_generate_seed_masks_completes_only_incomplete_tags(
    completes_web_tags, generate_masks, tmp_directory
):
    contents = [("ball",), ("box",)] * 6 + [("ball", "box")] * 2
    dataset, _ = colour_scenes.write_scenes(
        tmp_directory, ["ball", "box"], contents, [c[:1] for c in contents]
    )
    *web_records, user_record = dataset.records
    dataset = dataset.replace(records=(*(r.replace(is_web_image=True) for r in web_records), user_record))
    result = generate_masks(dataset, None, tag_settings=TagPredictionSettings(web=completes_web_tags))
    expected_tags = [*contents[:-2], ("ball", "box") if completes_web_tags else ("ball",), ("ball",)]
    assert [record.tags for record in result.records] == expected_tags
