# Each target makes the virtual environment that it needs.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test test-thorough lint bench gpu-check

demo: $(DEMO)/ready
	$(DEMO)/bin/attnc run 20x4096x64xf16 --check
	$(DEMO)/bin/attnc bench 20x4096x64xf16

test: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not thorough'

test-thorough: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m thorough

lint: $(DEV)/ready
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

bench: $(DEV)/ready
	$(DEV)/bin/python -m benchmarks speed
	$(DEV)/bin/python -m benchmarks calls
	$(DEV)/bin/python -m benchmarks costs
	$(DEV)/bin/python -m benchmarks training --memory

# On an NVIDIA card; an H100 gets both sm_90 and sm_90a. FlexAttention is slow to compile, so only
# the variants meet it. WITH names a Python that already has torch, pytest-xdist and attnc.
ON_CARD := $(or $(WITH),$(DEV)/bin/python)
gpu-check: $(if $(WITH),,$(DEV)/ready)
	@$(ON_CARD) -m benchmarks nvidia --find-card
	$(ON_CARD) -m pytest -q -n auto --maxprocesses 16 -m gpu tests/devices
	$(ON_CARD) -m benchmarks nvidia dense decode training calls --peers flash,cudnn,torch
	$(ON_CARD) -m benchmarks nvidia variants --types bf16

$(DEV)/ready: EXTRAS := [test,lint]
$(DEMO)/ready $(DEV)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.$(EXTRAS)'
	touch $@
