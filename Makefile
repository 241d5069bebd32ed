PYTHON ?= python3
JOBS ?= 2
CASES ?= 1000
SEED ?= 0
VENV := .venv
BIN := $(VENV)/bin
NEWEST := .venv-newest
READY := $(VENV)/.installed

# Few of the installed modules are ever imported, so Python compiles those, once, on first use.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: book pages lab test test-site test-newest test-package lint compile compile-all
.PHONY: fuzz sanitize mutants stale refresh rehearse bench

book: $(READY)
	$(BIN)/python -m tools.build_book

pages: $(READY)
	$(BIN)/python -m tools.build_book --stored

lab: $(BIN)/jupyter-lab
	$(BIN)/jupyter-lab book/index.ipynb $(OPTIONS)

test: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) --nbmake --nbmake-timeout 900 book tests

test-site: pages
	$(BIN)/python -m pytest -n $(JOBS) tests/site

test-package: $(READY)
	$(BIN)/python -m tools.check_package

test-newest: $(NEWEST)/.installed
	PYTHONPATH=kernels env -u TRITON_INTERPRET $(NEWEST)/bin/python -m tools.compile_kernels \
		--jobs $(JOBS) --targets sm_89 sm_90
	$(NEWEST)/bin/python -m pytest -n $(JOBS) tests --ignore tests/book --ignore tests/integrations

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

compile: $(READY)
	env -u TRITON_INTERPRET $(BIN)/python -m tools.compile_kernels --jobs $(JOBS)

compile-all: $(READY)
	env -u TRITON_INTERPRET $(BIN)/python -m tools.compile_kernels --jobs $(JOBS) --all

fuzz: $(READY)
	$(BIN)/python -m pytest -n $(JOBS) tests/fuzz --random-cases $(CASES) --random-seed $(SEED)

sanitize: $(READY)
	$(BIN)/python -m tools.sanitize

mutants: $(READY)
	$(BIN)/python -m tools.mutate --jobs $(JOBS)

stale: $(READY)
	$(BIN)/python -m tools.chapters stale

refresh: $(READY)
	$(BIN)/python -m tools.chapters refresh $(CHAPTERS)

rehearse: $(READY)
	$(BIN)/python -m tools.rehearse $(CHAPTERS)

bench: $(READY)
	$(BIN)/python -m sparse_attn.bench --json book/results/benchmark.json --overwrite

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) --requirement requirements.txt --editable .
	touch $@

$(BIN)/jupyter-lab: | $(READY)
	$(BIN)/python $(INSTALL) "jupyterlab>=4,<5"

# Triton comes second, because a CUDA build of torch pins an older one.
$(NEWEST)/.installed: requirements-newest.txt
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python $(INSTALL) --requirement requirements-newest.txt
	$(NEWEST)/bin/python $(INSTALL) --no-deps triton==3.9.0
	touch $@
