# Each target does its own set-up. Pass options in ARGS: make train ARGS="--download --model svm"
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: train compare tensorboard test test-simulated-card test-minimums lint check-install install

train: $(INSTALLED)
	@$(BIN)/python scripts/train_mnist.py $(ARGS)

compare: $(INSTALLED)
	@$(BIN)/python scripts/compare_optimizers.py $(ARGS)

tensorboard: $(INSTALLED)
	$(BIN)/tensorboard --logdir runs --host localhost $(ARGS)

# Each worker starts on its own half of the tests, so that they seldom compile the same kernel at once.
test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

test-simulated-card: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal --simulated-card -m "cuda and not real_card" tests $(ARGS)

test-minimums: $(INSTALLED)
	$(BIN)/python scripts/check_minimums.py --numprocesses 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(INSTALLED)
	$(BIN)/python scripts/check_install.py $(ARGS)

install: $(INSTALLED)

# Set-up writes to standard error, so that ARGS=--json prints JSON alone on the first run too.
$(INSTALLED): pyproject.toml | $(BIN)/pip
	@$(BIN)/python -m pip install --editable ".[dev]" >&2
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "torchgd needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -m venv .venv >&2
