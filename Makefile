PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: install browser demo test test-long test-gpu lint bench bench-linear

install: .venv/dev-installed

demo: .venv/installed
	$(BIN)/slotrain synth runs/clicks-demo
	$(BIN)/slotrain train configs/local.yaml --fresh
	$(BIN)/slotrain eval runs/local/model runs/clicks-demo/valid
	$(BIN)/slotrain predict runs/local/model runs/clicks-demo/valid -o runs/scores.csv

test: install
	$(BIN)/pytest -q -n 2 --dist loadgroup

# The report's test drives the system's Chromium.
browser:
	command -v chromium || command -v google-chrome || \
	    { apt-get update && apt-get install -y chromium; }

test-long: install browser
	$(BIN)/pytest -q -m long

# Without a GPU the tests skip, and the benchmark fails.
test-gpu: install
	$(BIN)/pytest -q -rs -m gpu tests/gpu
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	stubs=$$(mktemp -d) && PYTHON=$(BIN)/python sh proto/generate.sh $$stubs && \
	    for stub in $$stubs/*; do cmp $$stub proto/$${stub##*/} || exit; done && rm -r $$stubs

bench: .venv/installed runs/clicks/valid runs/bags/valid runs/0.1.0/src \
    runs/peer-torch/installed runs/peer-paddle/installed
	$(BIN)/python benchmarks/compare.py runs/clicks --bags runs/bags --release runs/0.1.0 $(BENCH) \
	    --torch runs/peer-torch/bin/python --paddle runs/peer-paddle/bin/python
	$(if $(BENCH),,$(MAKE) bench-linear)

bench-linear: .venv/installed runs/clicks-10m/valid.vw runs/peer-vw/installed
	$(BIN)/python benchmarks/linear.py runs/clicks-10m --vw runs/peer-vw/bin/python

runs/clicks/valid: | .venv/installed
	$(BIN)/python benchmarks/peers/make_clicks.py runs/clicks

runs/0.1.0/src:
	mkdir -p $(@D) && git archive 156ed9e | tar -x -C $(@D)

runs/bags/valid: | .venv/installed
	$(BIN)/python benchmarks/peers/make_clicks.py runs/bags --rows 500000 --keys 3

# 13 GB, in our format and in Vowpal Wabbit's.
runs/clicks-10m/valid.vw: | .venv/installed
	$(BIN)/python benchmarks/peers/make_clicks.py $(@D) --rows 10000000 --files 40 --vw

runs/peer-%/installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("slotrain needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/installed
