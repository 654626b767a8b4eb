PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest

# The test tools are large, so only the modules that get imported are compiled to bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-all test-accelerators test-oldest gpu-compiler skypilot lint format

demo: $(VENV)/.installed
	$(BIN)/jaxemb demo

# A broken link or a bad docstring is a warning, and -W makes that an error.
docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -W --fresh-env --quiet --conf-dir docs --doctree-dir build/doctrees . build/site
	@echo "Open build/site/index.html in a browser."

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-all: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-accelerators: gpu-compiler
	PYTHONPATH=$(VENV)/cuda $(BIN)/pytest -n 2 --dist worksteal tests/accelerators $(ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist worksteal $(ARGS)

gpu-compiler: $(VENV)/.installed-cuda

skypilot: $(VENV)/.installed-skypilot

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxemb needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-docs: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	touch $@ $(VENV)/.installed

$(VENV)/.installed-dev: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev,docs,peers]'
	touch $@ $(VENV)/.installed $(VENV)/.installed-docs

# Only what compiling needs of the cuda extra. It is kept apart, or every test's process would load it.
$(VENV)/.installed-cuda: $(VENV)/.installed-dev
	version=$$($(BIN)/python -c 'from importlib.metadata import version; print(version("jaxlib"))'); \
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/cuda jax-cuda12-plugin==$$version \
		jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12 'nvidia-cudnn-cu12<10'
	touch $@

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

# The floors are resolved first and alone, so that no test tool can lift one. The peers extra would,
# so it is left out, and the tests that need it skip.
$(OLDEST)/.installed: pyproject.toml requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --seed --python 3.11 $(OLDEST)
	$(BIN)/uv pip compile --quiet --python $(OLDEST) --resolution lowest-direct requirements.txt \
		--output-file $(OLDEST)/oldest.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraints $(OLDEST)/oldest.txt \
		--editable '.[dev]'
	touch $@

# For the tests that ask SkyPilot's own parsers. It has an environment of its own, since it pins much.
$(VENV)/.installed-skypilot: | $(BIN)/pip
	$(PYTHON) -m venv $(VENV)/skypilot
	$(VENV)/skypilot/bin/pip install --quiet --no-compile 'skypilot>=0.14.3,<0.15'
	touch $@
