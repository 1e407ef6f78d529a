PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test lint bench

run: $(VENV)/has-core
	$(BIN)/streamkit run examples/prompts.jsonl -o out.jsonl --model sim:flaky

test: $(VENV)/has-test
	$(BIN)/pytest -n 3 --dist loadfile

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.headline
	$(BIN)/python -m benchmarks.fan_in

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
