PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test bench

demo: $(READY)
	$(BIN)/python examples/digits.py

test: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2
	$(BIN)/pytest --numprocesses 2 --simulated tests/dropin

# For example: make bench OPTIONS="--cores 8 --parts training"
bench: $(READY)
	$(BIN)/python -m benchmarks $(OPTIONS)

# torch goes first and alone, so that no other package chooses its version.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@
