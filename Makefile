PYTHON ?= python3
BIN := .venv/bin
# Passed through the environment, so that any folder name survives the shell.
export PHOTOS FLOWERS CIFAR10

.PHONY: install demo test lint benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("veilvit needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[owner,server,dev]"
	@touch $@

demo: install
	$(BIN)/veilvit-owner demo $${PHOTOS:+"$$PHOTOS"}

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m pip install -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python -m benchmarks.speed "$$FLOWERS" "$$CIFAR10"

test: lint
	$(BIN)/pytest -n 2
