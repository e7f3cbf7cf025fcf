BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/python case_studies/icu_flu.py

test: .venv/installed
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml
	scripts/setup dev
	touch $@
