PYTHON ?= python3
BIN := .venv/bin
PROTOC := $(BIN)/python -m grpc_tools.protoc -I . fedmq/shared/serde/wire.proto

.PHONY: install demo test quick lint format proto bench

install: .venv/installed

# torch goes first and alone, so that nothing else pulls in a different build of it.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/fedmq demo

# Many tests mostly wait. A file stays in one process, since its tests share a broker and nodes.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not rabbitmq and not slow'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

proto: install
	$(PROTOC) --python_out=. --pyi_out=.

# Flower pins other versions of protobuf and cryptography, so it gets an environment of its own.
.venv-flower/installed: constraints.txt
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install -q -c constraints.txt torch
	.venv-flower/bin/pip install -q -c constraints.txt flwr
	touch $@

bench: install .venv-flower/installed
	$(BIN)/python benchmarks/compare.py
