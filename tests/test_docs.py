"""The docs and `--help` agree with the commands, the configs and the files."""

import re
import shlex

import pytest

from tests.tiny import ROOT
from webseg_jax import load_config
from webseg_jax.cli.parser import COMMANDS, parse_arguments
from webseg_jax.config import flatten_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_commands(text):
    """Returns the arguments of each `webseg` command that starts a line, without its [optional] parts."""
    text = re.sub(r"\[[^]\n]*\]", "", text.replace("\\\n", " ")).replace("TASK", "15-5")
    return [
        shlex.split(line.rstrip("'"), comments=True) for line in re.findall(r"(?m)^[ ']*webseg (.+)", text)
    ]


def check_command(argv):
    arguments = parse_arguments(argv)
    assert arguments.handler.__name__ == f"run_{argv[0]}_command"
    if "config" in arguments:
        assert load_config(arguments.config, arguments.overrides).recipe


def test_documented_commands_parse():
    code_blocks = [block for page in PAGES for block in page.read_text().split("```")[1::2]]
    commands = [argv for block in code_blocks for argv in extract_commands(block)]
    assert len(commands) > 20
    for argv in commands:
        check_command(argv)


@pytest.mark.parametrize(
    "argv", extract_commands((ROOT / "tests/stored/commands-1.txt").read_text()), ids=" ".join
)
def test_command_documented_in_first_release_parses(argv):
    check_command(argv)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_has_valid_example(command, capsys):
    with pytest.raises(SystemExit):
        parse_arguments([command, "--help"])
    (argv,) = extract_commands(capsys.readouterr().out)
    assert argv[0] == command
    check_command(argv)


def test_command_table_lists_every_command_module():
    modules = {path.stem for path in ROOT.glob("webseg_jax/cli/commands/*.py")}
    assert modules == {"__init__", *COMMANDS}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.+)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_config_reference_lists_every_key_of_default_config():
    reference = (ROOT / "docs/configs.md").read_text()
    # docs/web.md and docs/incremental.md describe the other sections.
    other_sections = ("crawl.", "captioner.", "caption_filter.", "replay.", "graft.")
    keys = [key for key in flatten_config(load_config()) if not key.startswith(other_sections)]
    assert [key for key in keys if f"`{key}`" not in reference] == []


def test_slurm_example_requests_several_cores_per_task():
    (command,) = re.findall(r"(?m)^srun .*", (ROOT / "docs/pods.md").read_text())
    assert int(re.search(r"--cpus-per-task (\d+)", command)[1]) > 1
