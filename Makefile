PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example test lint docs benchmark

example: $(VENV)/.example
	$(BIN)/python egs/digits/train.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

benchmark: $(VENV)/.test
	$(BIN)/python benchmarks/update.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.example: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $(shell grep '^torch==' requirements.txt) -e '.[examples]'
	touch $@

# pip 26 refuses padertorch, whose metadata names a git URL for an extra that is not used here.
$(VENV)/.test: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -q 'pip<26'
	$(BIN)/python -m pip install -q -r requirements.txt -e .
	touch $@
