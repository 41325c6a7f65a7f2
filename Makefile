# Each target makes the virtual environment that it needs.
PYTHON ?= python3
DEMO := .venv-demo
DEV := .venv

.PHONY: demo test test-thorough lint bench gpu-check

demo: $(DEMO)/ready
	$(DEMO)/bin/attnc run 20x4096x64xf16 --check
	$(DEMO)/bin/attnc bench 20x4096x64xf16

test: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q -n auto --maxprocesses 8 -m 'not thorough'

test-thorough: $(DEV)/ready
	$(DEV)/bin/python -m pytest -q -n auto --maxprocesses 4 -m thorough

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

# On an NVIDIA card. Compiling FlexAttention for every shape would take too long, so it is left out.
gpu-check: $(DEV)/ready
	@$(DEV)/bin/python -m benchmarks nvidia --find-card
	$(DEV)/bin/python -m pytest -q -n 4 -m gpu
	$(DEV)/bin/python -m benchmarks nvidia --peers flash,cudnn

$(DEV)/ready: EXTRAS := [test,lint]
$(DEMO)/ready $(DEV)/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.$(EXTRAS)'
	touch $@
