PYTHON ?= python3
BIN := .venv/bin
# Passed through the environment, so that any folder name survives the shell.
export PHOTOS FLOWERS CIFAR10

.PHONY: install demo quick test lint lock benchmark

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("veilvit needs Python 3.11 or later. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -c constraints.txt -e ".[dicom,experiments,server,dev]"
	@touch $@

demo: install
	$(BIN)/veilvit-owner demo $${PHOTOS:+"$$PHOTOS"}

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It keeps the versions that are locked already. UPGRADE=--upgrade takes the newest instead.
lock: install
	$(BIN)/python -m pip install uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --quiet -o constraints.txt $(UPGRADE)

benchmark: install
	$(BIN)/python -m pip install -c constraints.txt -e ".[benchmarks]"
	$(BIN)/python -m benchmarks.speed "$$FLOWERS" "$$CIFAR10"

quick: lint
	$(BIN)/pytest -n 2 -q -m "not slow"

test: lint
	$(BIN)/pytest -n 2
