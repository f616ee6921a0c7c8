"""Whole commands on several hosts, and runs that are killed and resumed."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest
from etils import epath

import webseg_jax
from data_prep.storage import files, locks, object_store
from tests import tiny
from tests.support import fake_object_store, multiprocess, tiny_clip
from tests.support.bootstrap_config import make_bootstrap_config
from webseg_jax.cli import main

FLOAT32_OVERRIDES = {
    "backbone.name": "tests.tiny:backbone",
    "backbone.dtype": "float32",
    "engine.log_every": 1,
}
CONFIG_BUILDERS = {
    "fast": lambda: tiny.make_config(inference__crf=False, **FLOAT32_OVERRIDES),
    "supervised": lambda: tiny.make_config(
        "supervised:dinov2", engine__steps_per_dispatch=2, **FLOAT32_OVERRIDES
    ),
    "bootstrap": lambda: make_bootstrap_config(
        "dinov2", FLOAT32_OVERRIDES | {"inference.crf": False, "pseudo_mask_inference.web_sec.crf": False}
    ),
    "incremental": lambda: tiny.make_incremental_config(
        "2-2",
        **FLOAT32_OVERRIDES,
        **{"new.caption_tags": False, "caption_filter.threshold": 0.0, "replay.source": "names"},
    ),
}


def save_config(config, path):
    files.write_json(path, config.to_dict())
    return path


def build_learn_arguments(recipe, data_directory, output_directory, workdir_name):
    config = CONFIG_BUILDERS[recipe]()
    if recipe == "fast":
        (prior_directory := output_directory / "clip").mkdir(exist_ok=True)
        tiny_clip.write_tiny_clip(prior_directory)
        config.prior.update(enabled=True, weights=str(prior_directory))
        config.self_training.trim_edges = True
    config_path = save_config(config, output_directory / f"{recipe}.json")
    arguments = ["learn", "--data", data_directory / "train", "--val", data_directory / "val"]
    if recipe != "supervised":
        arguments += ["--source", f"folder:{data_directory}/web"]
    return list(map(str, [*arguments, "--config", config_path, "--workdir", output_directory / workdir_name]))


def read_stage_results(workdir):
    """Returns the losses, the mIoU and the image count of each stage that has them."""
    stages = files.read_json(workdir / "results.json")["stages"]
    losses = {
        stage["name"]: [row["loss"] for row in files.read_jsonl(path)]
        for stage in stages
        if (path := workdir / stage["folder"] / "metrics.jsonl").exists()
    }
    return {
        "losses": losses,
        "miou": {stage["name"]: stage["miou"] for stage in stages if "miou" in stage},
        "image_counts": {stage["name"]: stage.get("images") for stage in stages},
    }


def assert_equal_to_single_device_run(recipe, workdir, data_directory, output_directory):
    assert main(build_learn_arguments(recipe, data_directory, output_directory, "single_device")) == 0
    actual = read_stage_results(workdir)
    expected = read_stage_results(output_directory / "single_device")
    assert actual["losses"]
    assert actual["image_counts"] == expected["image_counts"]
    tiny.assert_trees_close(actual["losses"], expected["losses"], rtol=2e-3)
    tiny.assert_trees_close(actual["miou"], expected["miou"], atol=0.1)


def wait_until(condition, process, timeout_seconds=120):
    """Returns when `condition()` is true, `process` has exited, or the timeout has elapsed."""
    deadline = time.monotonic() + timeout_seconds
    while not condition() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)


def find_latest_checkpoint_step(workdir):
    if object_store.is_remote(workdir):
        names = [name for name in object_store.list_file_sizes(workdir) if "/checkpoints/" in name]
    else:
        names = list(map(str, workdir.glob("stages/*/checkpoints/*")))
    stems = (name.removesuffix(".tar").rpartition("/")[2] for name in names)
    return max(map(int, filter(str.isdecimal, stems)), default=0)


@pytest.fixture(scope="module")
def two_host_run(synthetic_data_directory, tmp_path_factory):
    """Returns the output directory, and each command's output on each of two hosts with two devices."""
    directory = epath.Path(tmp_path_factory.mktemp("two_hosts"))
    data_directory = synthetic_data_directory
    model_arguments = [directory / "fast", "--allow-code"]
    commands = {
        "fast": ({}, build_learn_arguments("fast", data_directory, directory, "fast")),
        "eval": ({}, ["eval", *model_arguments, data_directory / "val", "--json"]),
        "predict": (
            {},
            ["predict", *model_arguments, data_directory / "val/images", "--out", directory / "masks"],
        ),
        "supervised": (
            {"WEBSEG_ACCELERATOR_PIPELINE": "1"},
            build_learn_arguments("supervised", data_directory, directory, "supervised"),
        ),
        "unshared": (
            {},
            build_learn_arguments("fast", data_directory, directory, "unshared-{process_index}"),
        ),
    }
    processes = multiprocess.launch_command_sequence(list(commands.values()))
    outputs = multiprocess.wait_for_processes(processes, expected_status=2)
    sections = [output.split(multiprocess.COMMAND_SEPARATOR) for output in outputs]
    assert [len(host_sections) for host_sections in sections] == [len(commands)] * 2, outputs
    return directory, dict(zip(commands, zip(*sections, strict=True), strict=True))


@pytest.mark.parametrize("recipe", ["fast", "supervised"])
def test_learn_on_two_hosts_equals_one_device(
    recipe, two_host_run, synthetic_data_directory, tmp_directory, single_device
):
    directory, outputs = two_host_run
    assert ["mIoU" in output for output in outputs[recipe]] == [True, False]
    assert_equal_to_single_device_run(recipe, directory / recipe, synthetic_data_directory, tmp_directory)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bootstrap", "incremental"])
def test_learn_on_two_hosts_equals_one_device_for_paper_recipes(
    recipe, synthetic_data_directory, tmp_directory, single_device
):
    arguments = build_learn_arguments(recipe, synthetic_data_directory, tmp_directory, recipe)
    outputs = multiprocess.wait_for_processes(multiprocess.launch_processes(arguments))
    assert ["mIoU" in output for output in outputs] == [True, False]
    assert_equal_to_single_device_run(recipe, tmp_directory / recipe, synthetic_data_directory, tmp_directory)


def test_eval_on_two_hosts_equals_one_host(two_host_run, synthetic_data_directory):
    directory, outputs = two_host_run
    output = outputs["eval"][0]
    model = webseg_jax.load(directory / "fast", allow_code=True)
    expected = webseg_jax.evaluate(model, synthetic_data_directory / "val")
    assert json.loads(output[output.index("{") :])["miou"] == pytest.approx(expected["miou"])


def test_predict_on_two_hosts_writes_every_mask(two_host_run):
    directory, _ = two_host_run
    assert len(list(directory.glob("masks/*.png"))) == 6


def test_learn_fails_before_any_stage_when_hosts_share_no_workdir(two_host_run):
    directory, outputs = two_host_run
    assert all("do not share" in output for output in outputs["unshared"])
    assert not (directory / "unshared-0" / "stages").exists()


def test_learn_after_sigkill_and_sigterm_equals_uninterrupted_run(
    synthetic_data_directory, tmp_directory, single_device, monkeypatch
):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    config = tiny.make_config("supervised:resnet18", train__steps=400, backbone__norm="sync")
    workdir = tmp_directory / "interrupted"
    arguments = ["learn", "--data", synthetic_data_directory / "train", "--workdir", workdir]
    arguments += ["--config", save_config(config, tmp_directory / "config.json")]

    def run_until_signal(condition, signal_number, *extra_arguments):
        process = tiny.start_cli_process(*arguments, *extra_arguments, stderr=subprocess.PIPE)
        wait_until(condition, process)
        process.send_signal(signal_number)
        stderr = process.communicate()[1]
        assert process.returncode == -signal_number, stderr
        return stderr

    def list_event_files():
        return list(workdir.glob("stages/train-*/tensorboard/events.*"))

    run_until_signal(
        lambda: find_latest_checkpoint_step(workdir), signal.SIGKILL, "--config.engine.checkpoint_seconds=0"
    )
    killed_step = find_latest_checkpoint_step(workdir)
    earlier_event_files = list_event_files()
    stderr = run_until_signal(lambda: list_event_files() != earlier_event_files, signal.SIGTERM)
    terminated_step = find_latest_checkpoint_step(workdir)
    assert terminated_step > killed_step
    assert f"resuming at step {killed_step} " in stderr
    assert f"stopping at step {terminated_step};" in stderr

    workdirs = [workdir, tmp_directory / "uninterrupted"]
    for directory in workdirs:
        webseg_jax.learn(workdir=directory, data=synthetic_data_directory / "train", config=config)
    assert len({(directory / "model/model.safetensors").read_bytes() for directory in workdirs}) == 1
    assert read_stage_results(workdirs[0])["losses"] == read_stage_results(workdirs[1])["losses"]


@pytest.mark.slow
def test_learn_in_bucket_resumes_on_other_hosts_after_random_kill(
    synthetic_data_directory, tmp_directory, monkeypatch
):
    """WEBSEG_TEST_KILLS sets the number of kills."""
    bucket = fake_object_store.create_bucket(tmp_directory / "objects", monkeypatch)
    train_directory = synthetic_data_directory / "train"
    object_store.copy_files(train_directory, bucket / "train", object_store.list_file_sizes(train_directory))
    config = tiny.make_config(
        "supervised:resnet18",
        train__steps=150,
        train__optimizer="sgd",
        backbone__norm="sync",
        engine__checkpoint_seconds=0.2,
        **FLOAT32_OVERRIDES,
    )
    workdir = bucket / "run"
    arguments = ["learn", "--data", bucket / "train", "--workdir", workdir]
    arguments += ["--config", save_config(config, tmp_directory / "config.json")]
    module = fake_object_store.__name__
    rng = random.Random(0)

    def start_run_and_kill_one_host(process_count, timeout_seconds):
        previous_step = find_latest_checkpoint_step(workdir)
        lock_path = workdir / locks.LOCK_FILE
        lock_path.unlink(missing_ok=True)  # Otherwise the run waits for the previous lock to expire.
        processes = multiprocess.launch_processes(arguments, process_count, device_count=1, module=module)
        wait_until(lock_path.exists, processes[0])
        wait_until(
            lambda: find_latest_checkpoint_step(workdir) > previous_step, processes[0], timeout_seconds
        )
        time.sleep(rng.uniform(0, 0.1))
        killed_process = processes.pop(rng.randrange(process_count))
        killed_process.kill()
        killed_process.communicate()
        outputs = multiprocess.wait_for_processes(processes, expected_status=None)
        assert all(outputs)
        assert all(process.returncode for process in processes)

    for attempt in range(int(os.environ.get("WEBSEG_TEST_KILLS", 1))):
        # A short timeout kills the host during data preparation or compilation, before any checkpoint.
        start_run_and_kill_one_host((2, 1, 3)[attempt % 3], rng.uniform(0, 5) if attempt % 4 == 1 else 120)
    (output,) = multiprocess.wait_for_processes(multiprocess.launch_processes(arguments, 1, module=module))
    assert "resuming at step" in output
    assert find_latest_checkpoint_step(workdir) == 0

    expected_workdir = tmp_directory / "uninterrupted"
    webseg_jax.learn(workdir=expected_workdir, data=train_directory, config=config)
    losses = read_stage_results(workdir)["losses"]
    assert len(losses["train"]) == 150
    tiny.assert_trees_close(losses, read_stage_results(expected_workdir)["losses"], rtol=2e-3)
    actual, expected = (
        webseg_jax.load(path, allow_code=True).variables for path in (workdir, expected_workdir)
    )
    tiny.assert_trees_close(actual, expected, atol=1e-3)


def test_distribute_disables_sharded_autotuning():
    script = """
import os, socket
import jax
import webseg_jax

with socket.socket() as listener:
    listener.bind(("127.0.0.1", 0))
    coordinator = f"127.0.0.1:{listener.getsockname()[1]}"
webseg_jax.distribute(coordinator, 1, 0)
jax.numpy.zeros(1) + 1  # XLA aborts here if it does not know a flag.
print(os.environ["XLA_FLAGS"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tiny.ROOT, text=True)
    assert "--xla_gpu_shard_autotuning=false" in output.split()
