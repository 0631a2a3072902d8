PYTHON ?= python3
BIN := .venv/bin
DEMO := TZ=UTC USERPRIO_DB=build/demo.db $(BIN)/userprio

.PHONY: demo test manual lint wheel bench

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@

demo: .venv/test.installed
	rm -f build/demo.db*
	$(DEMO) ingest --config fixtures/demo/groups.conf --at 2026-01-01 --site fixtures/demo/site.toml fixtures/demo
	$(DEMO) -grouporder -grouprollup
	$(DEMO) usage --period 2026-03
	$(DEMO) report --period 2026-03
	$(DEMO) quotas --explain biology
	$(DEMO) replay --period 2026-03 --set GROUP_ACCEPT_SURPLUS_biology=true
	$(DEMO) budget --at 2026-04-01
	$(DEMO) report --period 2026q1 --format html --output build/report.html
	@echo "The quarterly report is build/report.html, and docs/demo.md describes the scenario. For more: $(DEMO) status"

test: .venv/test.installed
	$(BIN)/pytest

# Writes the actual output of each example into the manual. Read the changes before you commit them.
manual: .venv/test.installed
	USERPRIO_REFRESH_MANUAL=1 $(BIN)/pytest --quiet tests/integration/test_docs.py

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Tests the wheel alone, in a new virtual environment and outside the checkout.
wheel: .venv/dev.installed
	rm -rf build/wheel
	$(BIN)/python -m build --wheel --outdir build/wheel
	$(PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/pip install --quiet --disable-pip-version-check build/wheel/*.whl
	tests/tools/try_install build/wheel/venv/bin/userprio

bench: .venv/test.installed
	$(BIN)/python -m tests.tools.benchmarks.run $(BENCH)
