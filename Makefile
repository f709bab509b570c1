PYTHON ?= python3
BIN := .venv/bin
# Compiling only what gets imported saves a minute, as long as Python may keep the result.
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
STREAMING := .venv/installed-streaming
NEWEST := .venv/newest-tensordict
OLDEST := .venv/oldest
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint bench bench-scale peers setup

demo: setup
	$(BIN)/tdfs demo

test: lint $(NEWEST) $(OLDEST) $(STREAMING)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4
	PYTHONPATH=$(NEWEST) $(BIN)/pytest tests/formats/test_tensordict.py
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -k 'libfuse3 or sftp or test_keys' \
		tests/mounting/test_bindings.py tests/mounting/test_mount.py \
		tests/storage/test_connections.py tests/formats/test_keys.py

quick: setup $(STREAMING)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m 'not slow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: peers
	$(BIN)/python -m benchmarks $(ONLY)

bench-scale: peers
	$(BIN)/python -m benchmarks scale viewer attach columns

peers: setup $(STREAMING)
	$(INSTALL) --editable '.[bench]'

setup: .venv/installed
	@sh scripts/install-system-packages

# Users write shards with releases newer than the pinned one. Delete the folder to get a later one.
$(NEWEST): .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ tensordict
	@touch $@

# The oldest accepted releases of the libraries whose behaviour differs across their range.
$(OLDEST): .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ \
		mfusepy==3.1.0 fsspec==2025.3.2 'numpy==1.26.0; python_version < "3.13"'
	@touch $@

# The reference for MDS, with only what it needs to read local shards: no cloud clients or models.
$(STREAMING): .venv/installed
	$(INSTALL) --no-deps mosaicml-streaming==0.13.0
	$(INSTALL) catalogue python-snappy tqdm zstd
	@touch $@

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tdfs needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	@touch $@
