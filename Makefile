PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install programs demo test lint generate

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "poolkeeper needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Fetched ahead, because tests may not reach beyond loopback.
programs: install
	$(BIN)/python -m tools.fetch_programs

demo: install
	$(BIN)/python -m poolkeeper.cli.demo examples/

test: programs
	$(BIN)/pytest --numprocesses 3 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generate: install
	$(BIN)/python -m tools.generate
