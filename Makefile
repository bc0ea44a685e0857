PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

# The suites that are also run over the distributed transport, on this machine and on Ray.
CORE := tests/autograd/test_outputs.py tests/sharding/test_rows.py tests/transport/test_distributed.py
PORTABLE := $(CORE) tests/test_zoo.py tests/autograd/test_autograd.py tests/controller tests/batch tests/engine tests/model \
	tests/replica tests/torch_layer/test_settings.py tests/integrations/test_libraries.py tests/sharding/test_escapes.py \
	tests/sharding/test_architectures.py tests/faults/test_errors.py tests/faults/test_table.py
CHOSEN := -m "not slow"
ELSEWHERE := $(CORE)

# Where `on-torch` and `on-python` keep an environment for each version, and the tests that they run there.
VENVS := .venvs
VERSIONED := tests/torch_layer tests/test_zoo.py tests/sharding/test_rows.py tests/autograd tests/controller tests/process tests/replica/test_compile.py \
	tests/replica/test_batch_norm.py tests/batch/test_layouts.py tests/choice tests/data_parallel/test_replicas.py \
	tests/engine/test_whole.py tests/faults/test_errors.py tests/model/test_large_buffers.py tests/model/test_model.py \
	tests/reports/test_check.py tests/sharing/test_parcels.py tests/transport/test_parameters.py \
	tests/workers/test_channel.py

.PHONY: demo test test-all bench gpu-report lint on-shared on-simulated on-gloo on-ray on-torch on-python

demo: $(READY)
	$(BIN)/python examples/digits.py

# The bytecode is for the hundred processes that tests start, where they may not write any. The other runs go beside the
# main one, whose tests of timeouts leave cores idle.
test: $(READY)
	$(BIN)/python -m compileall -q src
	$(MAKE) --jobs 2 --output-sync on-shared on-simulated on-ray lint on-gloo

test-all:
	$(MAKE) test CHOSEN= ELSEWHERE="$(PORTABLE)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

on-shared: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(CHOSEN)

on-simulated: $(READY)
	$(BIN)/pytest --simulated $(CHOSEN) tests/data_parallel tests/gpus tests/simulator

on-gloo: $(READY)
	$(BIN)/pytest --replicas-on gloo $(CHOSEN) $(ELSEWHERE)

# Ray lowers its workers' priority, so beside another run they would hardly get a core.
on-ray: $(READY)
	RAY_worker_niceness=0 $(BIN)/pytest --replicas-on ray $(CHOSEN) $(ELSEWHERE) tests/workers/test_ray.py tests/workers/test_namespaces.py

# For example: make on-torch VERSION=2.11.0. With VERSIONED=tests, it runs every folder.
on-torch: $(VENVS)/torch-$(VERSION)/.ready

# For example: make on-python VERSION=3.14. It takes that Python and its newest torch from conda-forge, with micromamba.
on-python: $(VENVS)/python-$(VERSION)/.ready

on-torch on-python:
	PYTHONPATH=$(CURDIR)/src $(<D)/bin/pytest --numprocesses 2 --dist worksteal $(VERSIONED)
	PYTHONPATH=$(CURDIR)/src $(<D)/bin/pytest --replicas-on gloo $(CHOSEN) tests/transport/test_distributed.py

# For example: make bench OPTIONS="--cores 8 --parts training"
bench: $(READY)
	$(BIN)/python -m benchmarks $(OPTIONS)

# It installs nothing, so that it tests the torch that you have. For another one: make gpu-report PYTHON=.venv/bin/python
gpu-report:
	$(PYTHON) -m benchmarks.gpu_report $(OPTIONS)

# torch goes first and alone, so that no other package chooses its version.
$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$$(grep '^torch==' requirements-dev.txt)"
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

$(VENVS)/torch-$(VERSION)/.ready: requirements-dev.txt
	$(if $(VERSION),,$(error Name a version of torch, as in: make on-torch VERSION=2.11.0))
	$(PYTHON) -m venv $(@D)
	sed 's/^torch==.*/torch==$(VERSION)/' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/pip install --quiet --requirement $(@D)/requirements.txt
	touch $@

$(VENVS)/python-$(VERSION)/.ready: requirements-dev.txt
	$(if $(VERSION),,$(error Name a version of Python, as in: make on-python VERSION=3.14))
	micromamba create --quiet --yes --prefix $(CURDIR)/$(@D) --channel conda-forge python=$(VERSION) pytorch-cpu pip
	grep -v '^torch==' requirements-dev.txt > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --requirement $(@D)/requirements.txt
	touch $@
