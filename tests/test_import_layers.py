"""Imports point down the layers of docs/architecture.md."""

import ast
import subprocess
import sys

import pytest

from tests.tiny import ROOT

# From top to bottom. Names in one string share a layer. The other modules of webseg_jax are one more layer.
WEBSEG_JAX_LAYERS = [
    "__main__",
    "cli",
    "workflows",
    "recipes review_app",
    "pipeline",
    "stages",
    "evaluation exporters",
    "segmenter",
    "inference",
    "engine",
    "objectives",
    "models",
    "ops",
    "__init__ __version__ config config_format fingerprint paths registry settings",
]
DATA_PREP_LAYERS = [
    "crawl exporters grabcut",
    "language",
    "datasets imaging importers",
    "storage",
    "execution",
    "__init__ __version__ arguments errors plugins",
]
LAYER_INDICES = {
    f"{package}.{name}": index
    for index, (package, names) in enumerate(
        [
            *(("webseg_jax", names) for names in WEBSEG_JAX_LAYERS),
            *(("data_prep", names) for names in DATA_PREP_LAYERS),
        ]
    )
    for name in names.split()
}


def get_layer_index(module):
    return LAYER_INDICES[".".join([*module.split("."), "__init__"][:2])]


def iterate_internal_imports():
    for path in [*ROOT.glob("webseg_jax/**/*.py"), *ROOT.glob("data_prep/**/*.py")]:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = (prefix + alias.name for alias in node.names)
                yield from ((module, name) for name in names if name.startswith(("webseg_jax", "data_prep")))


def test_imports_point_down():
    imports = set(iterate_internal_imports())
    assert len(imports) > 100
    upward_imports = {
        (source, target) for source, target in imports if get_layer_index(target) < get_layer_index(source)
    }
    assert upward_imports == set()


def list_imported_modules(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    )
    return set(output.stdout.split())


def test_help_imports_no_array_or_network_library():
    code = (
        "import contextlib, webseg_jax.cli\n"
        "with contextlib.suppress(SystemExit): webseg_jax.cli.main(['--help'])"
    )
    modules = list_imported_modules(code)
    assert "webseg_jax.cli.commands.crawl" in modules
    assert modules.isdisjoint({"jax", "cv2", "aiohttp"})


@pytest.mark.integration
def test_learn_imports_no_crawler_or_language_model_for_local_data(synthetic_data_directory, tmp_directory):
    code = (
        "import webseg_jax\n"
        f"source = 'folder:{synthetic_data_directory}/web'\n"
        f"webseg_jax.learn(sources=source, workdir='{tmp_directory}', until='web')"
    )
    modules = list_imported_modules(code)
    assert "webseg_jax.pipeline.runner" in modules
    assert (
        modules & {"aiohttp", "nltk", "scipy.ndimage", "tensorflow_datasets", "torch", "transformers"}
        == set()
    )
