PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# The tests start hundreds of processes, each of which would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-browser lint stubs opencl

demo: .venv/.base opencl
	$(BIN)/clsched demo

test: .venv/.test opencl
	$(BIN)/pytest -n 3 --dist loadfile

test-slow: .venv/.test opencl
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not exhaustive'

test-browser: .venv/.test opencl
	$(BIN)/pytest -n 2 -m browser tests/web

lint: .venv/.lint .venv-stubs/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/kubernetes-validate --strict docker/kubernetes/*.yaml
	PYTHON=.venv-stubs/bin/python scripts/generate-stubs --check

stubs: .venv-stubs/.ready
	PYTHON=.venv-stubs/bin/python scripts/generate-stubs

opencl: .venv/.base
	@scripts/ensure-opencl $(BIN)/python

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e .
	touch $@

.venv/.test: .venv/.base
	$(PIP) -c constraints.txt -e '.[test]'
	touch $@

.venv/.lint: .venv/.test
	$(PIP) -c constraints.txt -e '.[lint]'
	touch $@

# The generator needs an older protobuf than the rest, so it has an environment of its own.
.venv-stubs/.ready:
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/python -m pip install --quiet --disable-pip-version-check grpcio-tools==1.71.0
	touch $@
