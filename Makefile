PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests/startup $(BIN)/pytest -q
PIP := $(BIN)/python -m pip install --quiet
# The tests start Python many times, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab check quick test lint

demo: .venv/.notebooks
	$(BIN)/python scripts/demo.py notebooks/01-tour.ipynb build/tour.html

lab: .venv/.notebooks
	$(BIN)/jupyter lab notebooks/01-tour.ipynb

check: .venv/.test
	$(MAKE) --no-print-directory -j 2 lint quick

quick: .venv/.test
	$(PYTEST) -n 2 -m "not full and not slow"

# Many tests wait, so three workers keep two cores busy.
test: .venv/.test
	$(PYTEST) -n 3 --dist loadgroup --no-loadscope-reorder --nbval --nbval-current-env \
		--nbval-sanitize-with notebooks/sanitize.cfg notebooks tests

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.notebooks: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[notebooks]'
	touch $@

# DeepChem 2.8.0 pins numpy<2 and Python<3.12, but runs on newer ones.
.venv/.test: pyproject.toml | $(BIN)/python
	$(PIP) -e '.[test]'
	$(PIP) --no-deps --ignore-requires-python deepchem==2.8.0
	touch $@ .venv/.notebooks
