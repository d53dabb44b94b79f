PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q
NEWEST := 8.4.190
OLDEST := $(VENV)/ultralytics-8.3.0
# The other test files import what 8.3.0 lacks.
ON_BOTH = $(shell grep -rl --include='test_*.py' both_versions tests)

.PHONY: run test test-suite test-samples test-interpreter test-oldest test-installs counts lint

run: $(VENV)/installed
	$(BIN)/yolo11-fast demo

test: test-suite test-samples test-oldest

# On the GPU, or else on the virtual one.
test-suite: $(VENV)/installed
	$(PYTEST) -n 2 --dist worksteal

# One row of each op on two older virtual GPUs, and in Triton's interpreter.
test-samples: $(VENV)/installed
	$(MAKE) -j 2 --output-sync test-sm_86 test-sm_75 test-interpreter

test-sm_%:
	VIRTUAL_GPU=sm_$* $(PYTEST) -m sample tests/test_cases.py

test-interpreter:
	TRITON_INTERPRET=1 $(PYTEST) -m "sample or interpreter"

test-oldest: $(VENV)/installed $(OLDEST)/installed
	PYTHONPATH=$(abspath $(OLDEST)) $(PYTEST) -n 2 --dist worksteal -m both_versions $(ON_BOTH)

# Environments that users have: a Python, and what is installed before this package. Each takes about 6 GB.
torch-2.2 := python3.10 torch==2.2.0 torchvision==0.17.0 numpy==1.26.4 click==8.0.0 rich==12.0.0 ultralytics==8.3.0
torch-2.6 := python3.11 torch==2.6.0 torchvision==0.21.0 ultralytics==$(NEWEST)
torch-2.8 := python3.10 torch==2.8.0 torchvision==0.23.0 ultralytics==$(NEWEST)
torch-2.11 := python3.12 torch==2.11.0 torchvision==0.26.0 ultralytics==$(NEWEST)

test-installs: test-torch-2.2 test-torch-2.6 test-torch-2.8 test-torch-2.11

test-torch-%:
	tools/try-install $(VENV)/torch-$* $(torch-$*)

counts: $(VENV)/installed $(OLDEST)/installed
	$(BIN)/python benchmarks/count_steps.py --oldest $(abspath $(OLDEST))

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# Many forks stay on 8.3.0. It calls numpy.trapz, which NumPy 2.4 removed.
$(OLDEST)/installed: | $(VENV)/installed
	$(BIN)/pip install -q --upgrade --target $(OLDEST) "numpy<2.4" pandas py-cpuinfo tqdm
	$(BIN)/pip install -q --upgrade --target $(OLDEST) --no-deps ultralytics==8.3.0 seaborn
	touch $@
