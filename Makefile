PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-agents lint install

demo: .venv/runnable
	@$(BIN)/buzzactors demo

test: install
	$(BIN)/pytest -q -n 2

test-slow: install
	$(BIN)/pytest -q -n 2 -m slow

test-agents: install
	tests/agents/run $(BIN)/pytest -q -m agents $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/runnable: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/installed: .venv/runnable
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@
