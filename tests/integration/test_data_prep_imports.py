import subprocess
import sys

from tests.tiny import ROOT


def test_data_prep_and_cli_import_no_machine_learning_framework():
    script = """
import importlib, pkgutil, sys, data_prep, webseg_jax.cli
for module in pkgutil.walk_packages(data_prep.__path__, "data_prep."):
    if not module.name.endswith(".smolvlm_cpu"):  # Only the captioner imports it.
        importlib.import_module(module.name)
print(sorted({"jax", "torch", "tensorflow"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"
