PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet
# The package is made of five folders, but mypy and import-linter need it as one.
LINKED := build/linked

PEERS := build/peers
GALLERY := build/gallery
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_REPORT ?= gpu.json
# The ignored files have no test for a card, and import what a bare image may lack.
GPU_TESTS := --ignore=tests/pipeline/backends/gpu/test_opencl.py --ignore=tests/pipeline/engine/test_threads.py --ignore=tests/pipeline/engine/test_async_stream.py --ignore=tests/models/test_background.py tests/pipeline/backends tests/pipeline/compiler tests/pipeline/engine tests/models
# Each worker takes a run of neighbouring tests, since those share fixtures and compiled graphs.
ON_TWO_CORES := -n 2 --dist worksteal
WAITING := tests/pipeline/run tests/pipeline/serve tests/tools/test_voice_agent.py
KEPT_TIME := $(VENV)/.loopback-passed

.PHONY: demo test test-long test-computing test-waiting test-wheel lint format docs bench models gpu

demo: $(VENV)/.installed
	$(BIN)/hopline demo

# The tests start the command hundreds of times. Where PYTHONDONTWRITEBYTECODE is set, as in many
# containers, each start would otherwise compile all of the source again.
test: $(VENV)/.test-tools
	$(BIN)/python -m compileall -q pipeline nodes models tools
	$(BIN)/pytest $(ON_TWO_CORES) -m "not long and not loopback"

# Tests that wait for a clock or a server leave the cores mostly idle. Those that only compute fill
# that time, at the lowest priority. A busy machine may drop audio, so a real-time test that fails
# is tried again when nothing else runs.
test-long: $(VENV)/.test-tools
	rm -f $(KEPT_TIME)
	$(MAKE) --jobs 2 test-computing test-waiting
	test -e $(KEPT_TIME) || $(BIN)/pytest -m loopback --last-failed --reruns 2

test-computing:
	nice -n 19 $(BIN)/pytest $(ON_TWO_CORES) -p no:cacheprovider -m long $(addprefix --ignore=,$(WAITING))

test-waiting:
	$(BIN)/pytest -m long $(WAITING)
	-$(BIN)/pytest -m loopback --cache-clear && touch $(KEPT_TIME)

test-wheel:
	$(PYTHON) .ci/check_wheel.py

lint: $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf $(LINKED) && mkdir -p $(LINKED)/hopline
	ln -s $(addprefix ../../../,$(wildcard pipeline/*) models nodes graphs tools) $(LINKED)/hopline
	MYPYPATH=$(LINKED) $(BIN)/mypy -p hopline
	PYTHONPATH=$(LINKED) $(BIN)/lint-imports

format: $(VENV)/.test-tools
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python -m hopline.tools.manual docs

# The peers live in a folder of their own, which only this command puts on the path.
bench: $(VENV)/.test-tools $(PEERS)/.installed
	PYTHONPATH=$(PEERS) $(BIN)/hopline bench $(SUITES) --report bench.json

$(PEERS)/.installed: tools/bench/peers.txt | $(VENV)/.installed
	$(INSTALL) --no-deps --upgrade --target $(PEERS) --requirement $<
	touch $@

# So do the published models. MODELS="mimi piper" picks some.
models: $(VENV)/.test-tools $(GALLERY)/.installed
	PYTHONPATH=tests:$(GALLERY) $(BIN)/python -m gallery docs/models.md $(MODELS)

$(GALLERY)/.installed: tests/gallery/packages.txt | $(VENV)/.installed
	$(INSTALL) --no-deps --upgrade --target $(GALLERY) --requirement $<
	touch $@

# It needs no network and no media library, so it also runs in a bare PyTorch image.
gpu:
	$(GPU_PYTHON) -m pip install --quiet --no-deps --no-index --no-build-isolation --upgrade --target build/gpu .
	export PYTHONPATH=$(CURDIR)/build/gpu$${PYTHONPATH:+:$$PYTHONPATH}; \
	$(GPU_PYTHON) -m pytest -q -m gpu --continue-on-collection-errors $(GPU_TESTS); failed=$$?; \
	$(GPU_PYTHON) -m hopline.tools bench gpu --report $(GPU_REPORT) && exit $$failed

# With the extras that the README's commands need.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --upgrade pip setuptools
	$(INSTALL) --editable '.[serve,speech]'
	touch $@

$(VENV)/.test-tools: $(VENV)/.installed tests/third-party.txt
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps --requirement tests/third-party.txt
	touch $@
