PYTHON ?= python3
BIN := .venv/bin
export HF_HUB_DISABLE_TELEMETRY := 1
# pip compiles nothing, so Python must be free to cache the modules that it really imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test pytest lint

# Example: make train ARGS="--seed 1"
train: .venv/train.installed
	$(BIN)/python -m ragenv_train --env sokoban_imitation $(ARGS)

test: .venv/all,dev.installed
	$(MAKE) --jobs 2 lint pytest

pytest: .venv/all,dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: .venv/all,dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The stem is the list of extras.
.PRECIOUS: .venv/%.installed
.venv/%.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[$*]'
	touch $@
