# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# LiveKit and Pipecat, which the tests drive. Their pins differ from ours.
AGENTS := .venv-agents/.installed
# Two files at a time: much of a test's time is one core compiling, importing or waiting.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-all lint check-cuda test-gpu bench bench-gpu protos system-packages

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(AGENTS): tests/agents/requirements.txt
	test -x .venv-agents/bin/python || $(PYTHON) -m venv .venv-agents
	.venv-agents/bin/pip install --quiet --no-compile --requirement $<
	touch $@

demo: install
	$(BIN)/slotstream transcribe samples/speech.flac
	$(BIN)/slotstream caption samples/photo.jpg

# The checks of the CUDA path are among these tests.
test: lint system-packages $(AGENTS)
	$(PYTEST) -m 'not gpu and not slow' $(PYTEST_ARGS)

test-all: lint $(AGENTS)
	@.ci/system-packages --slow
	$(PYTEST) $(PYTEST_ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	PYTHON=$(PYTHON) protos/check.sh

check-cuda: install
	$(BIN)/pytest -m cuda_check

test-gpu: install
	$(BIN)/pytest -m gpu

bench: install
	$(BIN)/python -m benchmarks $(SECTIONS)

bench-gpu: install
	$(BIN)/python -m benchmarks.gpu

protos:
	PYTHON=$(PYTHON) protos/generate.sh

system-packages:
	@.ci/system-packages
