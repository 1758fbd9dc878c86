PYTHON_VERSION := $(shell cat .python-version)
HAS_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(PYTHON_VERSION)")' 2>/dev/null
# The first interpreter of that version on the PATH, or among those that uv or pyenv has installed.
PYTHON ?= $(shell for candidate in python3 python$(PYTHON_VERSION) \
	"$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null)" \
	"$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python3"; \
	do "$$candidate" $(HAS_VERSION) && echo "$$candidate" && break; done)
REQUIRED_PYTHON = "$(or $(PYTHON),$(error emsim needs Python $(PYTHON_VERSION): run `uv python install $(PYTHON_VERSION)` \
	or get it from python.org, and run make again))"
# gprMax has no build for Python 3.14.
PEER_PYTHON ?= python3.13
BIN := .venv/bin
# Two test processes occupy both cores, so the spinning threads of OpenMP and BLAS would only compete for them.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Modules are compiled when first used. Unless that is kept, every process spends seconds on it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-all lint docs peers benchmarks gpu-check slurm-check
install: .venv/installed

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(BIN)/python $(HAS_VERSION) || $(REQUIRED_PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/emsim generate tumour-maps --count 200 -o runs/demo-2d
	$(BIN)/emsim show runs/demo-2d -o runs/demo-2d.png
	$(BIN)/emsim generate ball-3d --set accuracy=draft -o runs/demo-3d
	$(BIN)/emsim show runs/demo-3d -o runs/demo-3d.png

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-all: test test-slow

docs: install
	$(BIN)/python -m docs.generate_reference
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

peers:
	apt-get install --yes openems python3-openems
	$(PEER_PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet 'gprmax>=4,<5' deepinv
	$(PEER_PYTHON) -m venv .peers-eispy2d
	.peers-eispy2d/bin/python -m pip install --quiet eispy2d

benchmarks: export CUDA_VISIBLE_DEVICES =
benchmarks: install
	$(BIN)/python benchmarks/fdtd_stepping.py
	$(BIN)/python benchmarks/mom_solve.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/phantoms.py
	$(BIN)/python benchmarks/antennas.py
	$(BIN)/python benchmarks/accuracy.py
	$(BIN)/python benchmarks/shortcuts.py
	$(BIN)/python benchmarks/exposure.py
	$(BIN)/python benchmarks/exposure_search.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/portability.py
	$(BIN)/python benchmarks/shortcut_search.py

# In an environment of its own, because the extra `gpu` needs an older NumPy than the tests run on.
gpu-check:
	$(REQUIRED_PYTHON) -m venv .venv-gpu
	grep -v '^numpy==' constraints.txt > .venv-gpu/constraints.txt
	.venv-gpu/bin/python -m pip install --quiet --constraint .venv-gpu/constraints.txt --editable '.[gpu]'
	.venv-gpu/bin/python benchmarks/gpu.py check slices
	$(PEER_PYTHON) -m venv .peers
	.peers/bin/python -m pip install --quiet 'gprmax>=4,<5' pycuda
	.venv-gpu/bin/python benchmarks/gpu.py stepping

slurm-check: install
	apt-get install --yes --no-install-recommends slurm-wlm munge
	$(BIN)/python benchmarks/slurm_check.py
	$(BIN)/python benchmarks/cluster_reliability.py
