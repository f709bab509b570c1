PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The lock holds the version of everything that is installed here, so CI changes only by a commit.
LOCK ?= constraints.txt
# Compiling only what gets imported saves a minute, as long as Python may keep the result.
# As a variable, the lock also holds for the environment in which pip builds the package.
INSTALL := PIP_CONSTRAINT=$(abspath $(LOCK)) $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4
TEST_TOOLS := $(VENV)/installed-test-tools
NEWEST := $(MAKE) VENV=.venv/newest LOCK=.venv/newest.txt
OLDEST := $(VENV)/oldest
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint newest oldest lock bench bench-scale peers setup

demo: setup
	$(BIN)/tdfs demo

test: lint $(TEST_TOOLS)
	$(PYTEST)

quick: setup $(TEST_TOOLS)
	$(PYTEST) -m 'not slow'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests on the newest release of everything but torch, in an environment of their own.
newest:
	rm -rf .venv/newest && mkdir -p .venv
	grep '^torch==' constraints.txt > .venv/newest.txt
	$(NEWEST) peers test

# Moves the lock to those releases, if the tests pass on them.
lock: newest
	{ echo '# Every development dependency. `make lock` writes this file.'; \
		.venv/newest/bin/pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

# Some tests on the oldest accepted releases of libraries whose behaviour differs across their range.
oldest: setup $(TEST_TOOLS)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(OLDEST) \
		fsspec==2025.3.2 'numpy==1.26.0; python_version < "3.13"'
	PYTHONPATH=$(OLDEST) $(BIN)/pytest -k 'sftp or test_keys' tests/storage tests/formats

bench: peers
	$(BIN)/python -m benchmarks $(ONLY)

bench-scale: peers
	$(BIN)/python -m benchmarks scale viewer attach columns

peers: setup $(TEST_TOOLS)
	$(INSTALL) --editable '.[bench]'

setup: $(VENV)/installed
	@sh scripts/install-system-packages

# The example plug-in, and the references for MDS and Megatron with only what reads local shards.
$(TEST_TOOLS): $(VENV)/installed
	$(INSTALL) --no-deps mosaicml-streaming==0.13.0 megatron-core==0.16.1 \
		--editable docs/examples/tdfs-lmdb
	$(INSTALL) catalogue lmdb python-snappy tqdm zstd
	@touch $@

$(VENV)/installed: pyproject.toml $(LOCK)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tdfs needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]'
	@touch $@
