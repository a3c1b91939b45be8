PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadscope --no-loadscope-reorder -q

.PHONY: demo gpu-check test pytest check lint docs clean

demo: .venv/.ready
	$(BIN)/dfq-mm demo --out demo

gpu-check: .venv/.ready
	$(BIN)/dfq-mm gpu-check $(ARGS)

test: pytest lint docs

pytest: .venv/.ready
	$(PYTEST)

check: lint
	$(PYTEST) tests/core tests/data tests/metrics tests/released/test_surface.py

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.ready
	$(BIN)/mkdocs build --strict

.venv/.ready: pyproject.toml setup.py
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(None if (3, 10) <= sys.version_info < (3, 15) \
		else f"This needs Python 3.10 to 3.14, not {sys.version.split()[0]}. Name one: make PYTHON=python3.13 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --upgrade pip
	$(BIN)/pip install -e '.[dev]'
	$(BIN)/dfq-mm nnunet install
	touch $@

clean:
	rm -rf build dist site *.egg-info .mypy_cache .ruff_cache .pytest_cache .import_linter_cache
