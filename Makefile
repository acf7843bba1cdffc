PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo quick test lint docs figures oldest benchmark baselines peers

demo: .venv/.installed
	$(BIN)/posterity compare riverswim --agents psrl,ucrl2 --steps 10000 --runs 100 --out results/demo

quick: .venv/.installed-dev
	$(BIN)/pytest -q -n auto -m "not slow"

test: lint docs
	$(BIN)/pytest -q -n auto

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict --quiet

figures: .venv/.installed-dev
	$(BIN)/python tests/manual.py

oldest: .venv/.installed-dev
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) .peers/oldest
	$(BIN)/uv pip install --quiet --python .peers/oldest --resolution lowest-direct . "pytest>=8"
	.peers/oldest/bin/pytest -q tests/test_docs.py -k tutorials

benchmark: .venv/.installed-dev peers
	$(BIN)/python benchmarks/first_runs.py
	$(BIN)/python benchmarks/features.py
	$(BIN)/python benchmarks/simulation.py .peers/rlberry/bin/python
	$(BIN)/python benchmarks/solvers.py
	$(BIN)/python benchmarks/planning.py --peer-python .peers/planning/bin/python
	$(BIN)/python benchmarks/inference.py
	$(BIN)/python benchmarks/games.py --seed 3 --peer-games 40
	$(BIN)/python benchmarks/parametric.py
	$(BIN)/python benchmarks/logs.py
	$(BIN)/python benchmarks/covariates_large.py 1
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/study.py memory
	$(BIN)/python benchmarks/study.py speed 200000
	$(BIN)/python benchmarks/study.py service
	$(BIN)/python benchmarks/trials.py planning

baselines: .venv/.installed .peers/rlberry/.installed .peers/statisticalrl/.installed
	$(BIN)/python benchmarks/baselines.py .peers/rlberry/bin/python .peers/statisticalrl/bin/python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev,docs]"
	touch $@ .venv/.installed

peers: $(patsubst %,.peers/%/.installed,rlberry statisticalrl games planning)

.peers/planning/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet stormpy mdpsolver scipy
	touch $@

# rlberry needs an older Gymnasium than ours, so it gets an environment of its own.
.peers/rlberry/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet rlberry==0.6.0 gymnasium==0.29.1 numba
	touch $@

# statisticalrl's agents use only NumPy 1 and SciPy, of all that it asks for.
.peers/statisticalrl/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet numpy==1.24.3 scipy==1.15.2
	$(@D)/bin/python -m pip install --quiet --no-deps statisticalrl-learners==2.2507
	touch $@

# sgamesolver builds and runs only on NumPy 1, which needs Python 3.12 or older.
.peers/games/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet numpy==1.26.4 scipy cython setuptools wheel
	$(@D)/bin/python -m pip install --quiet --no-build-isolation numpy==1.26.4 sgamesolver==1.0.2
	touch $@
