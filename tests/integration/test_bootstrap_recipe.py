import numpy as np
import pytest

import webseg_jax
from data_prep import grabcut
from data_prep.imaging import masks
from tests import tiny
from tests.support.bootstrap_config import INFERENCE_SECTIONS, NETWORK_SECTIONS, make_bootstrap_config
from webseg_jax.models import vgg
from webseg_jax.models.backbones import BACKBONES

pytestmark = pytest.mark.usefixtures("single_device")


@pytest.fixture
def run_bootstrap(synthetic_data_directory, tmp_directory):
    """Provides a function that runs a config in `tmp_directory`, and returns the stage results by name."""

    def run_config(config, **options):
        results = webseg_jax.learn(
            ["car"],
            workdir=tmp_directory,
            data=synthetic_data_directory / "train",
            sources=f"folder:{synthetic_data_directory}/web",
            config=config,
            **options,
        )
        return {stage["name"]: stage for stage in results["stages"]}

    return run_config


@pytest.fixture
def rectangular_grabcut_masks(monkeypatch):
    """Replaces GrabCut's input masks, because it rejects the predictions of an untrained network."""
    refine_mask = grabcut.refine_mask
    rectangle = np.pad(np.ones((30, 40), np.uint8), ((15, 15), (20, 20)))

    def refine_rectangle(image, mask, *arguments, **options):
        return refine_mask(image, masks.resize_mask(rectangle, mask.shape), *arguments, **options)

    monkeypatch.setattr(grabcut, "refine_mask", refine_rectangle)


def assert_bootstrap_completed(stages, workdir):
    assert {"initial-sec", "filter", "web-sec", "grabcut", "web-fcn", "fusion", "final-fcn"} <= set(stages)
    assert webseg_jax.load(workdir).predict(tiny.make_random_image(0, (60, 80, 3))).shape == (60, 80)


def test_bootstrap_runs_every_stage_with_reduced_vgg16(
    run_bootstrap, rectangular_grabcut_masks, tmp_directory, monkeypatch
):
    # A separate name, because feature shapes are cached by backbone settings.
    monkeypatch.setitem(BACKBONES, "reduced-vgg16", BACKBONES["vgg16"])
    monkeypatch.setattr(vgg, "_GROUPS", tuple((16, indices[:1]) for _, indices in vgg._GROUPS))
    overrides = {f"{section}.head.width": 8 for section in NETWORK_SECTIONS}
    overrides |= {"final.head.global_width": 8, "backbone.name": "reduced-vgg16"}
    overrides["inference.crf"] = False  # The `web-masks` stage still runs the CRF.
    assert_bootstrap_completed(run_bootstrap(make_bootstrap_config("vgg16", overrides)), tmp_directory)


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["vgg16", "resnet50"])
def test_bootstrap_runs_every_stage_with_full_size_networks(
    backbone, run_bootstrap, rectangular_grabcut_masks, tmp_directory
):
    assert_bootstrap_completed(run_bootstrap(make_bootstrap_config(backbone)), tmp_directory)
    (tmp_directory / "stages").rmtree()  # The stage models take several gigabytes.


@pytest.mark.parametrize(
    ("config_key", "stage_name"),
    [("use.web", "fusion"), ("use.filter", "filter"), ("use.web_fcn", "web-fcn"), ("use.grabcut", "grabcut")],
)
def test_bootstrap_ablation_omits_its_stage(config_key, stage_name, run_bootstrap):
    overrides = {"backbone.name": "tests.tiny:backbone"}
    all_stages = run_bootstrap(make_bootstrap_config("resnet18", overrides), dry_run=True)
    stages = run_bootstrap(make_bootstrap_config("resnet18", overrides | {config_key: False}), dry_run=True)
    assert stage_name in all_stages.keys() - stages.keys()
    assert "initial-sec" in stages


def test_bootstrap_completes_on_frozen_features_when_filter_rejects_all_images(
    run_bootstrap, synthetic_data_directory, tmp_directory
):
    overrides = {"backbone.name": "tests.tiny:backbone", "filter.min_area_fraction": 1}
    # The VGG16 test covers the CRF, which is slow to compile.
    overrides |= {f"{section}.crf": False for section in INFERENCE_SECTIONS}
    stages = run_bootstrap(make_bootstrap_config("dinov2", overrides), val=synthetic_data_directory / "val")
    assert stages["filter"]["images"] == 0
    assert "web-sec" not in stages
    assert "miou" in stages["final-fcn"]
    assert "its class covers" in (tmp_directory / "report.html").read_text()
