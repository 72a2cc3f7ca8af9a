# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
RUNS ?= $(or $(TMPDIR),/tmp)/offmap-runs

.PHONY: demo test lint check-wheel doorkey faults soak test-sheeprl

demo: .venv/service.installed
	$(BIN)/offmap demo

test: .venv/dev.installed
	$(BIN)/python -m pytest -n 2 -ra $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

check-wheel: .venv/dev.installed
	.ci/check-wheel

# sheeprl's pins conflict with the other development packages, so it has an environment of its own.
test-sheeprl:
	$(PYTHON) -m venv .venv-sheeprl
	.venv-sheeprl/bin/pip install --quiet -c constraints.txt -e '.[service]' sheeprl==0.8.4 pytest pytest-timeout
	.venv-sheeprl/bin/python -m pytest examples/test_sheeprl_agent.py

faults: .venv/dev.installed
	$(BIN)/python -m tests.fleet.faults

soak: .venv/dev.installed
	$(BIN)/python -m benchmarks.soak

# Trains the shipped model again, into $(RUNS)/doorkey.
doorkey: .venv/service.installed
	$(BIN)/offmap record doorkey --policy exploring --episodes 4000 --seed 1 --out $(RUNS)/doorkey-training
	$(BIN)/offmap record doorkey --policy competent --episodes 2000 --seed 100 --out $(RUNS)/doorkey-calibration
	$(BIN)/offmap train $(RUNS)/doorkey-training --updates 6000 --half --out $(RUNS)/doorkey
	$(BIN)/offmap calibrate $(RUNS)/doorkey $(RUNS)/doorkey-calibration --out $(RUNS)/doorkey

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@
