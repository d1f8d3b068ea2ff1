# Every target but `hardware` and `wheels` sets up what it needs in .venv. PYTHON is 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROGRAMS ?= 2000
MUTATIONS ?= 20000
SEED ?= 0

# CuPy and NVRTC have wheels for Linux. The toolkit is no newer than the driver's CUDA, or than 13.0 with no driver.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -nE 's/.*CUDA (UMD )?Version: *(1[2-9]\.[0-9]+).*/\2/p')
CUDA := $(if $(filter Linux,$(shell uname -s)),$(if $(filter 12.%,$(DRIVER)),cuda12,cuda13))
# CuPy's bfloat16 needs 12.2, whose cubins the two drivers before it can load.
TOOLKIT := $(if $(CUDA),"cuda-toolkit<=$(if $(filter 12.0 12.1,$(DRIVER)),12.2,$(or $(DRIVER),13.0)).99")
comma := ,

.PHONY: demo models test lint test-slow fuzz fingerprint bench hardware wheels clean

demo: $(VENV)/base.stamp
	$(BIN)/python examples/demo.py

models: $(VENV)/examples.stamp
	$(BIN)/python -m examples.compare
	$(BIN)/python -m examples.compare_chat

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

hardware:
	$(PYTHON) -m bench.hardware $(ARGS)

# What a GPU machine with no network may lack: CuPy has brought NumPy. PYTHON_VERSION is that machine's.
wheels:
	$(PYTHON) -m pip download -q -d build/wheels --no-deps --only-binary=:all: \
		$(addprefix --python-version ,$(PYTHON_VERSION)) $(shell sed -n '/^install_requires/,/^$$/s/^ \{4\}\(.*\)/"\1"/p' setup.cfg | grep -v numpy)

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e $(if $(DRIVER),".[$(CUDA)]" $(TOOLKIT),.)
	touch $@

$(VENV)/dev.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev$(if $(CUDA),$(comma)$(CUDA))]" $(TOOLKIT)
	touch $@

$(VENV)/examples.stamp: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[examples$(if $(CUDA),$(comma)$(CUDA))]" $(TOOLKIT)
	touch $@
