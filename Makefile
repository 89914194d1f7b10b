PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint package

demo: .venv/installed-base
	$(BIN)/advprob demo

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright

# Installs a wheel, or with SOURCE=git+file://$PWD a checkout, and uses it from another folder.
package:
	PYTHON=$(PYTHON) .ci/package $(SOURCE)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[test,lint]"
	touch $@
