# Every target sets up what it needs in .venv. PYTHON is 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROGRAMS ?= 2000
MUTATIONS ?= 20000
SEED ?= 0

# CuPy and NVRTC have wheels for Linux. The driver, if there is one, decides between CUDA 12 and 13.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\([0-9]*\).*/\1/p')
CUDA := $(if $(filter Linux,$(shell uname -s)),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))
comma := ,

.PHONY: demo models test lint test-slow fuzz fingerprint bench hardware clean

demo: $(VENV)/base.stamp
	$(BIN)/python examples/demo.py

models: $(VENV)/examples.stamp
	$(BIN)/python -m examples.compare

test: lint
	$(BIN)/python -m pytest -q -n auto -m "not slow"

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -q -n auto -m slow

fuzz: $(VENV)/dev.stamp
	TC_FUZZ_PROGRAMS=$(PROGRAMS) TC_FUZZ_MUTATIONS=$(MUTATIONS) TC_FUZZ_SEED=$(SEED) \
		$(BIN)/python -m pytest -q -n auto -k "generated or mutat"

fingerprint: $(VENV)/dev.stamp
	@$(BIN)/python -m tests.fingerprint

bench: $(VENV)/dev.stamp
	$(BIN)/python -m bench $(ARGS)

hardware: $(VENV)/dev.stamp
	$(BIN)/python -m bench.hardware $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(DRIVER),[$(CUDA)])"
	touch $@

$(VENV)/dev.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev$(if $(CUDA),$(comma)$(CUDA))]"
	touch $@

$(VENV)/examples.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[examples$(if $(CUDA),$(comma)$(CUDA))]"
	touch $@
