PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The test tools are large, so only the modules that get imported are compiled to bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint format

demo: $(VENV)/.installed
	$(BIN)/jaxemb demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxemb needs Python 3.11 or later: run make with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[all,dev,peers]'
	touch $@ $(VENV)/.installed
