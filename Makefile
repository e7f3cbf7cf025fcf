BIN := .venv/bin
# The matrices are small, so threads only slow them.
PYTHON := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python
# `make bench SHARED=FOLDER` uses the real data in FOLDER/data, in place of simulated data.
REAL := $(if $(SHARED),--shared $(SHARED))

.PHONY: demo test lint docs bench studies

demo: .venv/has-dev
	$(PYTHON) case_studies/icu_flu.py

test: .venv/has-dev
	$(PYTHON) -m pytest -q -n 2 --dist worksteal

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/has-docs
	$(BIN)/mkdocs build --quiet

bench: .venv/has-bench
	$(PYTHON) -m benchmarks.flu $(REAL)
	$(PYTHON) -m benchmarks.owls $(REAL)
	$(PYTHON) -m benchmarks.scaling
	$(PYTHON) -m benchmarks.read_draws
	$(PYTHON) -m benchmarks.branching
	$(PYTHON) -m benchmarks.renewal --days 90
	$(PYTHON) -m benchmarks.renewal --days 365
	$(PYTHON) -m benchmarks.renewal --scaling
	$(PYTHON) -m benchmarks.simulators

studies: .venv/has-dev
	$(if $(SHARED),$(PYTHON) -m studies.references $(REAL))
	$(PYTHON) -m studies.gaussian_graphs
	$(PYTHON) -m studies.error_coverage
	$(PYTHON) -m studies.calibration
	$(PYTHON) -m studies.conflict
	$(PYTHON) -m studies.respiratory_brute_force
	$(PYTHON) -m studies.renewal_coverage
	$(PYTHON) -m studies.renewal_meld

.venv/has-%: pyproject.toml
	scripts/setup $*
	touch $@
