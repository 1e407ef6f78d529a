PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: run test test-lowest lint bench

run: $(VENV)/has-core
	$(BIN)/streamkit run examples/prompts.jsonl -o out.jsonl --model sim:flaky

test: $(VENV)/has-test
	$(BIN)/pytest -n 3 --dist loadfile

# The core, on the lowest versions that pyproject.toml allows.
test-lowest: $(VENV)/has-core
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)-lowest
	$(BIN)/uv pip install --quiet --python $(VENV)-lowest --resolution lowest-direct --editable '.[trio,otel]'
	$(BIN)/uv pip install --quiet --python $(VENV)-lowest pytest pytest-timeout pytest-xdist \
		opentelemetry-sdk pydantic trustme
	$(VENV)-lowest/bin/pytest -n 2 tests/core tests/terminal tests/agents/test_tools.py tests/run/test_job.py \
		tests/client/test_continuing.py tests/client/test_options.py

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
