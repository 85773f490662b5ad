PYTHON ?= python3
LATEST_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP_INSTALL = $(BIN)/pip install -q $(addprefix -c ,$(CONSTRAINTS))

.PHONY: run install test pytest test-latest test-slurm test-gpu bench lint format browser

run: install
	$(BIN)/python -m matrix +sweep=qwen2

install: $(VENV)/installed

test: lint pytest

# A run spends much of its time importing on one core, so two test files go at once.
pytest: install browser
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

# No pins: the newest release of every engine. megatron-core 0.17 and later need Python 3.12.
test-latest:
	$(MAKE) pytest PYTHON=$(LATEST_PYTHON) VENV=.venv-latest CONSTRAINTS=

test-slurm: install
	tests/slurm/with_cluster.sh $(BIN)/python -m pytest -m slurm tests/slurm

test-gpu: install
	$(BIN)/python -m matrix +sweep=qwen2 device=cuda
	$(BIN)/python -m proofs.faults device=cuda
	$(BIN)/python -m matrix.calibrate device=cuda

bench: install
	$(BIN)/python -m benchmarks $(ONLY)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Without Chromium, the tests of parity.html are skipped.
browser:
	@command -v chromium >/dev/null || [ "$$(id -u)" != 0 ] || ! command -v apt-get >/dev/null || \
	  { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; } >/dev/null

# torch goes first: DeepSpeed's build looks for it.
$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) torch
	$(PIP_INSTALL) -e '.[dev,launchers]'
	touch $@
