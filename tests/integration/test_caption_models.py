"""`webseg caption` with real transformers models."""

import numpy as np
import pytest

from data_prep.datasets import synthetic
from data_prep.language.captions import caption
from data_prep.storage import files
from tests.support.fake_downloads import encode_image


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def image_directory(tmp_directory):
    for class_name in ("car", "house"):
        image = synthetic.render_scene(np.random.default_rng(1), [class_name])[0]
        files.write_bytes(tmp_directory / "images" / f"{class_name}.png", encode_image(image, "PNG"))
    return tmp_directory / "images"


def test_default_model_names_object_in_image(transformers, image_directory, tmp_directory):
    records = caption(image_directory, tmp_directory / "output").records
    assert len(records) == 2
    for record in records:
        assert record.name.removesuffix(".png") in record.caption
        assert not record.caption.startswith("An image")


def test_local_model_without_chat_template(transformers, image_directory, tmp_directory):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "an", "image", "of", "cat", "dog"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_config = sizes | {"vocab_size": 10, "bos_token_id": 2, "sep_token_id": 3, "encoder_hidden_size": 16}
    model = transformers.BlipForConditionalGeneration(
        transformers.BlipConfig(text_config=text_config, vision_config=sizes | {"image_size": 32})
    )
    output_layer = model.text_decoder.cls.predictions
    for bias in (output_layer.bias, output_layer.decoder.bias):
        bias.data[vocabulary.index("cat")] = 50
    model_directory = tmp_directory / "blip"
    model.save_pretrained(model_directory)
    files.write_json(
        model_directory / "preprocessor_config.json",
        {"image_processor_type": "BlipImageProcessor", "size": {"height": 32, "width": 32}},
    )
    transformers.BlipProcessor(
        transformers.AutoImageProcessor.from_pretrained(model_directory),
        transformers.BertTokenizer({word: index for index, word in enumerate(vocabulary)}),
    ).save_pretrained(model_directory)
    dataset = caption(image_directory, tmp_directory / "output", model=str(model_directory), tokens=2)
    assert {record.caption for record in dataset.records} == {"cat cat"}
