"""The review page in Chromium."""

import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import webseg_jax
from data_prep.imaging.masks import read_mask
from tests import tiny
from tests.support.browser import open_page, requires_chromium
from tests.support.review_run import write_image_record, write_review_run
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.pipeline.review_decisions import load_decisions
from webseg_jax.pipeline.runner import PipelineRunner

pytestmark = requires_chromium

MARKUP = '"><script>window.injected=1</script><img src=x onerror="window.injected=1">'


def test_page_of_large_run_loads_one_page_and_shows_markup_as_text(tmp_directory):
    record = write_image_record(tmp_directory / "a.png", tags=(MARKUP,))
    images = {str(index): record.replace(name=f"{index}{MARKUP}") for index in range(20_000)}
    images["rejected"] = record.replace(rejection_reason=MARKUP)
    workdir = write_review_run(tmp_directory / "run", images, ("background", MARKUP, "green", "blue"))
    # Without `allow_code` the model does not load, so the order of the images is fixed.
    with webseg_jax.review(workdir) as server, open_page() as page:
        page.goto(server.url.partition("#")[0])
        expect(page.locator("#message")).to_contain_text("Open the whole address")
        expect(page.locator(".card")).to_have_count(0)

        page.goto(server.url)
        expect(page.locator(".card .photo[src]")).to_have_count(48)
        expect(page.locator("[data-view=training]")).to_have_text("Training 20,000")
        expect(page.locator("#classes .class-label").first).to_have_text(MARKUP)
        page.get_by_text("Next", exact=True).click()
        expect(page.locator(".card .name").first).to_have_text(f"48{MARKUP}")
        expect(page.locator(".card .tags").first).to_have_text(MARKUP)

        page.keyboard.press("Enter")
        expect(page.locator("#viewer .name")).to_have_text(f"48{MARKUP}")
        page.keyboard.press("+")
        page.wait_for_function(
            "element => element.scrollWidth > 1.9 * element.clientWidth", arg=page.query_selector("#viewport")
        )
        page.keyboard.press("a")
        expect(page.locator("#message")).to_contain_text("only after it is shown")
        page.keyboard.type("23d")
        expect(page.locator("#viewer .badge")).to_have_text("dropped")
        assert load_decisions(workdir)["48"].tags == (MARKUP, "green", "blue")
        page.keyboard.type("uuu")
        expect(page.locator("[data-view=decided]")).to_have_text("Decided 0")
        assert load_decisions(workdir) == {}

        page.keyboard.press("Escape")
        page.locator("[data-view=rejected]").click()
        expect(page.locator(".card")).to_have_count(1)
        expect(page.locator(".card .name")).to_have_text("a.png")
        expect(page.locator(".card .reason")).to_have_text(MARKUP)
        assert page.locator("body script, img[src=x]").count() == 0
        assert page.evaluate("window.injected") is None


@pytest.fixture
def training_sets(monkeypatch):
    """A list that receives the records of the last training stage of each run."""
    training_sets = []
    run = PipelineRunner.run

    def run_and_record(runner, until):
        is_finished = run(runner, until)
        *_, streams = filter(None, (stage.training_streams for stage in runner.pipeline.stages.values()))
        training_sets.append([record for stream in streams for record in runner.get_value(stream).records])
        return is_finished

    monkeypatch.setattr(PipelineRunner, "run", run_and_record)
    return training_sets


def make_decisions(page, url):
    """Uses the mouse and the keyboard. Returns the dropped, retagged, accepted and restored image's name."""
    page.goto(url)
    expect(page.locator("#order")).to_have_text("Least certain first")
    page.locator("#classes button", has_text="car").click()
    expect(page.locator("#classes [aria-pressed=true]")).to_contain_text("car")
    cards = page.locator(".card")
    names = cards.locator(".name").all_text_contents()[:3]

    cards.nth(0).get_by_role("button", name="Drop").click()
    expect(cards.nth(0).locator(".badge")).to_have_text("dropped")

    page.keyboard.press("ArrowRight")
    page.keyboard.press("t")
    expect(page.locator("#viewer .name")).to_have_text(names[1])
    page.get_by_role("checkbox", name="car").click()
    expect(cards.nth(1).locator(".tags")).not_to_contain_text("car")
    page.keyboard.press("Escape")

    overlay = cards.nth(2).locator(".overlay")
    expect(overlay).to_be_visible()
    page.keyboard.press("m")
    expect(overlay).to_be_hidden()
    page.keyboard.press("m")
    cards.nth(2).get_by_role("button", name="Accept").click()
    expect(cards.nth(2).locator(".badge")).to_have_text("accepted")

    page.locator("[data-view=rejected]").click()
    expect(cards.first.locator(".badge")).to_have_text("rejected")
    expect(cards.first.locator(".reason")).not_to_be_empty()
    page.keyboard.press("r")
    expect(cards.first.locator(".badge")).to_have_text("restored")
    return [*names, cards.first.locator(".name").text_content()]


@pytest.mark.parametrize("recipe", ["tests.support.review_recipe:recipe", "fast"])
def test_decisions_survive_killed_server_and_change_training_set(
    recipe, synthetic_data_directory, tmp_directory, training_sets, monkeypatch
):
    workdir = tmp_directory / "run"
    config = tiny.make_config(
        recipe=recipe, inference__crf=False, engine__cache_dir=str(tmp_directory / "cache")
    )
    options = {"workdir": workdir, "sources": f"folder:{synthetic_data_directory}/web", "config": config}
    webseg_jax.learn(**options)
    with tiny.start_cli_process("review", workdir, "--allow-code", stdout=subprocess.PIPE) as server:
        try:
            with open_page() as page:
                dropped, retagged, accepted, restored = make_decisions(
                    page, server.stdout.readline().split()[1]
                )
                server.kill()
                server.wait()
                page.keyboard.press("d")
                expect(page.locator("#message")).to_contain_text("server has stopped")
        finally:
            server.kill()
    decisions = load_decisions(workdir)
    (mask_path,) = (workdir / "review" / decision.mask for decision in decisions.values() if decision.mask)
    accepted_mask = np.asarray(Image.open(mask_path))

    with monkeypatch.context() as patch:
        patch.setattr(InputProvider, "encoder", property(lambda _: pytest.fail("a feature was computed")))
        results = webseg_jax.learn(**options)
    before, after = ({record.name: record for record in records} for records in training_sets)
    assert dropped in before and dropped not in after
    assert restored not in before or "car" not in before[restored].tags
    assert "car" in after[restored].tags
    assert "car" in before[retagged].tags and "car" not in after[retagged].tags
    np.testing.assert_array_equal(read_mask(after[accepted].mask), accepted_mask)
    assert before[accepted].is_web_image and not after[accepted].is_web_image
    assert {stage["name"]: stage.get("images") for stage in results["stages"]}["accepted-masks"] == 1

    assert "earlier_model" in results
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "user-cache"))
    assert webseg_jax.clean(workdir) > 0
    assert load_decisions(workdir) == decisions
    np.testing.assert_array_equal(Image.open(mask_path), accepted_mask)
