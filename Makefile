# Each target does its own set-up. Pass options in ARGS: make train ARGS="--download --model svm"
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: train compare tensorboard test lint install

train: $(INSTALLED)
	@$(BIN)/python scripts/train_mnist.py $(ARGS)

compare: $(INSTALLED)
	@$(BIN)/python scripts/compare_optimizers.py $(ARGS)

tensorboard: $(INSTALLED)
	$(BIN)/tensorboard --logdir runs --host localhost $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

# Set-up writes to standard error, so that ARGS=--json prints JSON alone on the first run too.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	@$(BIN)/python -m pip install --editable ".[dev]" >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "torchgd needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv >&2
