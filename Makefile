PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/ultralytics-8.3.0
# The other test files import what 8.3.0 lacks.
ON_BOTH = $(shell grep -rl --include='test_*.py' both_versions tests)

.PHONY: run test lint

run: $(VENV)/installed
	$(BIN)/yolo11-fast demo

test: $(VENV)/installed $(OLDEST)/installed
	$(BIN)/pytest -q -n 2 --dist worksteal
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest -q -n 2 --dist worksteal -m both_versions $(ON_BOTH)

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
