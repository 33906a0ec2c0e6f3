PYTHON ?= python3
BIN := .venv/bin
PACKAGES := dags featurestore jobs model

.PHONY: install lint test

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

test: install
	$(BIN)/pytest -m 'not slow'

# mypy and import-linter do not follow setuptools' package-dir, so they read the folders through links.
build/src/longhist:
	mkdir -p $@
	for package in $(PACKAGES); do ln -s ../../../$$package $@/$$package; done

lint: install build/src/longhist
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/src $(BIN)/mypy -p longhist
	PYTHONPATH=build/src $(BIN)/lint-imports
