PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-oldest test-sglang lint docs gpu gpu-pack

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing torch, Dagster and the rest into .venv. This takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	test -f demo/tensorkiln.yaml || $(BIN)/tensorkiln init demo --demo >/dev/null
	$(BIN)/tensorkiln backfill --project demo
	@$(BIN)/python -c 'from tensorkiln import Cache; tensor = Cache("demo/caches/prompts").get("fox"); print("Read back the prompt fox:", list(tensor.shape), tensor.dtype)'
	@echo "Open the UI with: $(BIN)/tensorkiln ui --project demo"

# Three workers keep two cores busy, since many tests wait for a daemon or a server.
test: install
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 3 --dist worksteal

test-oldest: .venv-oldest/.installed
	OMP_NUM_THREADS=1 .venv-oldest/bin/pytest --numprocesses 3 --dist worksteal

# Each dependency at the floor of its range.
.venv-oldest/.installed: pyproject.toml
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2/p' $< > $(@D)/floors.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/floors.txt --editable '.[dev]'
	touch $@

test-sglang: install .venv-sglang/.installed
	$(BIN)/pytest -rP tests/sglang_backend/real_engine.py

.venv-sglang/.installed: tests/sglang_backend/make_environment.sh
	PYTHON=$(PYTHON) $< $(@D)
	touch $@

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m tests.docs.commands

# Installs nothing: a GPU machine has its own torch, and often no network.
gpu:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

# What such a machine may lack, in .gpu-pack. PACK='--python 3.11' chooses another Python.
gpu-pack: install
	$(BIN)/python -m benchmarks.gpu_pack $(PACK)
