PYTHON ?= python3
# Several peers have no build for Python 3.15, and RecBole needs NumPy 1.
PEER_PYTHON ?= python3.14
BIN := .venv/bin
PEERS := $(patsubst benchmarks/peers/%-requirements.txt,.peers/%/.installed,$(wildcard benchmarks/peers/*-requirements.txt))

.PHONY: demo test docs bench

demo: .venv/.installed
	$(BIN)/longplay demo

test: .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

docs: .venv/.installed
	$(BIN)/python tools/generate_reference.py

bench: .venv/.developing $(PEERS)
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.peers/recbole/.installed: PEER_PYTHON = python3.12
.peers/%/.installed: benchmarks/peers/%-requirements.txt
	$(PEER_PYTHON) -m venv .peers/$*
	.peers/$*/bin/pip install --quiet --requirement $<
	$(if $(filter ope,$*),.peers/ope/bin/pip install --quiet --no-deps obp==0.4.1)
	touch $@
