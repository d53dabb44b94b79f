PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q
SIDE_BY_SIDE := --no-print-directory -j 2 --output-sync

# Releases of Ultralytics. The newest is the one in the environment; the others each get a folder.
NEWEST := 8.4.190
OLDEST := 8.3.0
BETWEEN := 8.3.253 8.4.20
SWEPT := $(OLDEST) 8.3.20 8.3.40 8.3.63 8.3.78 8.3.100 8.3.130 8.3.160 8.3.190 8.3.220 8.3.253 \
	8.4.0 8.4.7 8.4.20 8.4.40 8.4.70 8.4.100 8.4.128 8.4.160 $(NEWEST)
RELEASES := $(VENV)/releases
OLD_NEEDS := $(VENV)/old-needs
ON_RELEASE = PYTHONPATH=$(abspath $(RELEASES)/$*):$(abspath $(OLD_NEEDS)):$$PYTHONPATH
# Files with no marked test may import what an old release lacks.
marked_in = -m both_versions $(shell grep -rl --include='test_*.py' both_versions $(1))
TABLES := tests/integration/test_supported.py tests/integration/test_known_code.py

# Environments that users have: a Python, and what is installed before this package. Each takes about 6 GB.
torch-2.2 := python3.10 torch==2.2.0 torchvision==0.17.0 numpy==1.26.4 click==8.0.0 rich==12.0.0 ultralytics==$(OLDEST)
torch-2.6 := python3.11 torch==2.6.0 torchvision==0.21.0 ultralytics==$(NEWEST)
torch-2.8 := python3.10 torch==2.8.0 torchvision==0.23.0 ultralytics==$(NEWEST)
torch-2.11 := python3.12 torch==2.11.0 torchvision==0.26.0 ultralytics==$(NEWEST)

.PHONY: run test test-suite test-interpreter test-releases test-installs supported counts lint
.PRECIOUS: $(RELEASES)/%/ultralytics

# Without a GPU, the virtual one is many times quicker than Triton's interpreter, which runs where that cannot start.
HAS_CUDA = $(BIN)/python -c "import torch; assert torch.cuda.is_available()" 2>/dev/null
run: $(VENV)/installed
	@if ! $(HAS_CUDA) && tools/virtual-gpu/run $(HAS_CUDA); then through=tools/virtual-gpu/run; fi; \
		$$through $(BIN)/yolo11-fast demo

# The suite comes first, so that the runs on other releases find its kernels compiled.
test: test-suite $(OLD_NEEDS)
	$(MAKE) $(SIDE_BY_SIDE) $(addprefix test-release-,$(OLDEST) $(BETWEEN)) test-sm_86 test-sm_75 test-interpreter

# On the GPU, or else on the virtual one.
test-suite: $(VENV)/installed
	$(PYTEST) -n 2 --dist worksteal

# One row of each op on an older virtual GPU, and in Triton's interpreter.
test-sm_%: $(VENV)/installed
	VIRTUAL_GPU=sm_$* $(PYTEST) -m sample tests/test_cases.py

test-interpreter: $(VENV)/installed
	TRITON_INTERPRET=1 $(PYTEST) -m "sample or interpreter"

# The oldest release runs every marked test. Ops and modules differ too little in between to run theirs again.
MARKED = $(call marked_in,$(addprefix tests/integration/,criterion training loader inference) $(TABLES))
test-release-$(OLDEST): MARKED = $(call marked_in,tests)
# 8.3.220 keeps its own masks in validation, and 8.4.0's own segmentation loss fails on a batch of two.
test-release-8.3.220: MARKED += -k "not (test_validator and segment)"
test-release-8.4.0: MARKED += -k "not (criterion and (segment or masks_without_overlap))"
test-release-%: $(RELEASES)/%/ultralytics $(OLD_NEEDS)
	$(ON_RELEASE) $(PYTEST) $(MARKED)

test-releases: $(OLD_NEEDS)
	$(MAKE) $(SIDE_BY_SIDE) --keep-going $(addprefix test-release-,$(SWEPT))

# Rewrites the tables of docs/supported.md. Run it without -j.
supported: $(addprefix supported-,$(SWEPT))

supported-%: $(RELEASES)/%/ultralytics $(OLD_NEEDS)
	$(ON_RELEASE) $(PYTEST) tests/integration/test_supported.py --rewrite

test-installs: test-torch-2.2 test-torch-2.6 test-torch-2.8 test-torch-2.11

test-torch-%:
	tools/try-install $(VENV)/torch-$* $(torch-$*)

counts: $(RELEASES)/$(OLDEST)/ultralytics $(OLD_NEEDS)
	$(BIN)/python benchmarks/count_steps.py --oldest $(abspath $(RELEASES)/$(OLDEST)):$(abspath $(OLD_NEEDS))

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Most of what is installed is never imported, so compiling it all would be wasted.
$(VENV)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

$(RELEASES)/%/ultralytics: | $(VENV)/installed
	$(BIN)/pip install -q --no-compile --no-deps --target $(@D) ultralytics==$*

# What 8.3 imports and the newest does not. It also calls numpy.trapz, which NumPy 2.4 removed.
$(OLD_NEEDS): | $(VENV)/installed
	$(BIN)/pip install -q --no-compile --upgrade --target $@.unfinished "numpy<2.4" pandas py-cpuinfo tqdm
	$(BIN)/pip install -q --no-compile --upgrade --target $@.unfinished --no-deps seaborn
	mv $@.unfinished $@
