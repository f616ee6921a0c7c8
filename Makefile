# Needs only Python 3.11 or newer. Everything is installed into .venv.
PYTHON ?= python3
BIN := .venv/bin
# With `make test EXTRAS=dev,bench`, the tests also compare with PyTorch and pydensecrf.
EXTRAS ?= dev
# For gpu-check: `job` (learn and predict) or `steps` (the training steps).
SUITE ?= job
export WNSEARCHDIR ?= $(firstword $(wildcard /usr/share/wordnet) $(CURDIR)/.venv/wordnet)
APT := apt-get -qq -o Dir::State::Lists=$(CURDIR)/.venv/apt -o Dir::Cache=$(CURDIR)/.venv/apt -o Debug::NoLocking=1

# The tests install without bytecode, and start many processes that should not each compile it anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: chromium demo test test-unit test-slow lint gpu-compile test-gpu-compile gpu-check

demo: .venv/installed
	$(BIN)/webseg demo

test: .venv/installed-$(EXTRAS) $(WNSEARCHDIR)/data.noun
	$(BIN)/pytest -q -n 2 --dist worksteal --durations=20

test-unit: .venv/installed-$(EXTRAS)
	$(BIN)/pytest -q -n 2 --dist worksteal tests/data_prep tests/webseg_jax

test-slow: .venv/installed-$(EXTRAS) $(WNSEARCHDIR)/data.noun
	$(BIN)/pytest -q -n 2 -m slow

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The browser for the tests of `webseg review`, which are skipped without it. It needs root on Debian.
chromium:
	command -v chromium || (apt-get -qq update && apt-get -qq install --no-install-recommends chromium >/dev/null)

# Compiles the default recipe for two NVIDIA cards. It needs no GPU.
gpu-compile: gpu-compile-t4 gpu-compile-h100 test-gpu-compile

test-gpu-compile: .venv/cuda/installed | .venv/installed-$(EXTRAS)
	PYTHONPATH=.venv/cuda $(BIN)/pytest -q tests/integration/test_gpu_*.py

gpu-compile-%: .venv/cuda/installed | .venv/installed-$(EXTRAS)
	PYTHONPATH=.venv/cuda JAX_PLATFORMS=cpu $(BIN)/webseg bench --compile-only --platform cuda --gpu $*

# It installs nothing, so it runs without a network: use the Python that has webseg, JAX and PyTorch.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(SUITE)

# XLA's CUDA compiler, outside the import path: JAX logs errors if it finds the plugin but no GPU.
.venv/cuda/installed: constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-deps --no-compile --upgrade -c constraints.txt --target $(@D) \
		jax-cuda13-plugin jax-cuda13-pjrt nvidia-cudnn-cu13 nvidia-cuda-nvcc nvidia-nvvm
	touch $@

# WordNet for the tests: Debian's package, unpacked without root, or else NLTK's copy.
$(CURDIR)/.venv/wordnet/data.noun: | .venv/installed-$(EXTRAS)
ifneq ($(shell command -v apt-get),)
	mkdir -p .venv/apt/partial
	cd .venv/apt && $(APT) update && $(APT) download wordnet-base && dpkg -x wordnet-base*.deb .
	mv .venv/apt/usr/share/wordnet .venv/wordnet
else
	$(BIN)/python -m nltk.downloader -q -e -d .venv/nltk wordnet
	$(BIN)/python -m zipfile -e .venv/nltk/corpora/wordnet.zip .venv
endif

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[$*]'
	touch $@
