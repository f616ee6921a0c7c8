import pytest

from webseg_jax import UserError
from webseg_jax.pipeline.graph import Pipeline


def return_value(context, value=None):
    return value


def test_stage_output_has_no_truth_value_or_dataset_attribute():
    output = Pipeline().add_stage("first", return_value)
    with pytest.raises(TypeError, match="only_if"):
        bool(output)
    with pytest.raises(AttributeError):
        _ = output.records


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("first", return_value, "two stages named"),
        ("../second", return_value, "invalid stage name"),
        ("second", lambda context: 1, "module level"),
    ],
)
def test_add_stage_rejects_invalid_stage(name, function, message):
    pipeline = Pipeline()
    pipeline.add_stage("first", return_value)
    with pytest.raises(UserError, match=message):
        pipeline.add_stage(name, function)


def test_list_steps_includes_evaluation_of_until_stage():
    pipeline = Pipeline()
    pipeline.validation_dataset = pipeline.add_stage("val", return_value)
    pipeline.add_evaluation_stage("model", pipeline.add_stage("model", return_value))
    pipeline.add_stage("last", return_value)
    assert [step.output.name for step in pipeline.list_steps("model")] == ["val", "model", "eval-model"]
    assert len(pipeline.list_steps("last")) == len(pipeline.list_steps()) == 4
