import huggingface_hub

from data_prep.storage import model_card


def test_render_card_has_header_that_the_hub_reads():
    card = huggingface_hub.ModelCard(model_card.render_card(["background"], base_repository="owner/name"))
    assert (card.data.pipeline_tag, card.data.base_model) == ("image-segmentation", "owner/name")


def test_render_card_keeps_class_names_as_text():
    card = model_card.render_card(["background", "<img src=x>|[a](b)\n# c", "caf\udce9"])
    assert "| 1 | \\<img src=x\\>\\|\\[a\\](b) \\# c |\n| 2 | caf? |\n" in card


def test_write_card_replaces_only_unedited_card(tmp_directory, caplog):
    first_card, second_card = (model_card.render_card(["background", name]) for name in ("cat", "dog"))
    model_card.write_card(tmp_directory, first_card)
    model_card.write_card(tmp_directory, second_card)
    assert model_card.read_card(tmp_directory) == second_card
    for edited_card in (second_card.replace("dog", "Dog"), second_card + "\nNotes\n", "Notes"):
        (tmp_directory / "README.md").write_text(edited_card)
        model_card.write_card(tmp_directory, first_card)
        assert model_card.read_card(tmp_directory) == edited_card
    assert "was edited" in caplog.text
