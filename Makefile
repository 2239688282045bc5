PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WHEELS ?= .wheels
ENVS ?= .envs
CONDA ?= micromamba

# Nothing is compiled to bytecode at installation, so keep what the first import compiles.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install -q --no-compile
# Three workers keep two cores busy, as many tests wait for a disk or a process.
PYTEST := -q -n 3 --dist worksteal
# What `make quick` runs: the files whose tests start few processes and train briefly.
QUICK := tests/test_api.py tests/test_helpers.py tests/test_other_libraries.py \
	tests/configurable tests/data/test_batch.py tests/summary tests/released/test_stored_runs.py \
	$(patsubst %,tests/checkpoint/test_%.py,background encoding formats old_runs weights) \
	$(patsubst %,tests/train/test_%.py,changes evaluation events guard mistakes optimizer \
		ownership restoring splitting tracking trainer validation)

# The runs on the CPU and on the simulated GPU fill each other's pauses.
ifeq ($(MAKECMDGOALS),test)
MAKEFLAGS += -j2
endif

.PHONY: example quick test test-cpu test-simulated test-versions test-slurm
.PHONY: lint docs benchmark wheels gpu

.PRECIOUS: $(ENVS)/%/.test

example: $(VENV)/.example
	$(BIN)/python egs/digits/train.py

quick: $(VENV)/.test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(QUICK) -k 'not (sacred or imports_are_lazy)'

test: test-cpu test-simulated

test-cpu: $(VENV)/.test
	$(BIN)/python -m pytest $(PYTEST)

test-simulated: $(VENV)/.test
	SIMULATED_GPUS=1 $(BIN)/python -m pytest -q -p no:cacheprovider -m cuda tests/gpu & \
	SIMULATED_GPUS=2 $(BIN)/python -m pytest -q -m 'cuda or any_device'; \
	status=$$?; wait $$! && exit $$status

# A wheel would load the system's C++ library, which is too old for conda's packages.
test-versions: test-with-oldest test-with-newest
test-with-%: $(ENVS)/%/.test
	CONDA_PREFIX=$(abspath $(ENVS))/$* LD_PRELOAD=$(abspath $(ENVS))/$*/lib/libstdc++.so.6 \
		$(ENVS)/$*/bin/python -m pytest $(PYTEST)

test-slurm: $(VENV)/.test
	TEST_SLURM=1 $(BIN)/python -m pytest -q tests/slurm

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	$(BIN)/sphinx-build -q -W --keep-going docs docs/_build

benchmark: $(VENV)/.test
	$(BIN)/python benchmarks/update.py

# On a machine with a network, for a Linux machine of the same architecture with this Python.
GPU_PYTHON_VERSION ?= 3.12
wheels:
	$(PYTHON) -m pip download -q -d $(WHEELS) --only-binary :all: \
		--python-version $(GPU_PYTHON_VERSION) -r benchmarks/gpu_requirements.txt

# PYTHON has torch, and its environment is not changed.
gpu:
	rm -rf $(ENVS)/gpu
	$(PYTHON) -m pip install -q --no-index --find-links $(WHEELS) --target $(ENVS)/gpu \
		-r benchmarks/gpu_requirements.txt
	PYTHONPATH=$(CURDIR):$(abspath $(ENVS)/gpu) \
		$(PYTHON) $(if $(SIMULATED_GPUS),-m tests.simulated_gpu) benchmarks/gpu.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.example: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) $(shell grep '^torch==' requirements.txt) -e '.[examples]'
	touch $@

# pip 26 refuses padertorch, whose metadata names a git URL for an extra that is not used here.
$(VENV)/.test: pyproject.toml requirements.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) 'pip<26'
	$(BIN)/python $(INSTALL) -r requirements.txt -e .
	touch $@

$(ENVS)/oldest/bin/python:
	$(CONDA) create -q -y -p $(abspath $(ENVS))/oldest -c conda-forge \
		python=3.10 'pytorch=2.6.0=cpu_generic*' 'numpy=1.26' pip

$(ENVS)/newest/bin/python:
	$(CONDA) create -q -y -p $(abspath $(ENVS))/newest -c conda-forge \
		python=3.13 'pytorch=2.14.1=cpu*' pip

# The other packages come in the newest versions that fit, but for the old setuptools.
$(ENVS)/%/.test: pyproject.toml requirements.txt | $(ENVS)/%/bin/python
	sed -E '/^(torch|numpy)==/d; /^setuptools/!s/==.*//' requirements.txt > $(@D)/wanted.txt
	$(@D)/bin/python $(INSTALL) 'pip<26'
	$(@D)/bin/python -m pip list --format=freeze | grep -E '^(torch|numpy)==' >> $(@D)/wanted.txt
	$(@D)/bin/python $(INSTALL) -r $(@D)/wanted.txt -e .
	touch $@
