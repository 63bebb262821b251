PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE
PROTOC := $(BIN)/python -m grpc_tools.protoc -I . fedmq/shared/serde/wire.proto

.PHONY: install axe demo test quick lint format proto docs pictures bench pythons lowest

install: .venv/installed

# torch goes first and alone, so that nothing else pulls in a different build of it.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

# The accessibility checks of the browser tests, which are skipped without it.
AXE := .venv/node_modules/axe-core/axe.min.js
axe: $(AXE)
$(AXE): | install
	npm install --silent --no-save --ignore-scripts --prefix .venv axe-core@4.14.1

demo: install
	$(BIN)/fedmq demo

# Many tests mostly wait. A file stays in one process, since its tests share a broker and nodes. The folders run in
# their own order, so that the short unit tests come last and both processes end together.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not rabbitmq and not slow'

# What `pythons` and `lowest` run: the tests that need no broker, and none of the large libraries that only tests use.
INTEGRATION := approval confinement delivery differential_privacy evaluation export migrations \
	own_plugins real_models registration results secure statistics training
SUBSET ?= tests/unit tests/integration/contract $(INTEGRATION:%=tests/integration/test_%.py)
TEST_SUBSET = -m pytest --numprocesses $(PROCESSES) --dist loadfile -m 'not rabbitmq' $(SUBSET) \
	--deselect tests/unit/test_serde.py::test_generated_code_is_current
PROCESSES ?= 2
EXTRAS := torch,excel,packages,databases,scans,dicom,tensorboard,mlflow
TEST_TOOLS := hypothesis lifelines opacus psutil pytest pytest-timeout pytest-xdist statsmodels webtest xgboost-cpu xlwt
PYTHONS ?= 3.12 3.13 3.14

# The Python and its CPU build of torch come from conda-forge.
.PRECIOUS: .venv-3.%/installed
.venv-3.%/installed: pyproject.toml | install
	$(BIN)/python tests/support/pythons.py $(@D) python=3.$* pip 'pytorch * cpu_generic*'
	$(@D)/bin/python -m pip install -q -e '.[$(EXTRAS)]' $(TEST_TOOLS)
	touch $@

pythons: $(PYTHONS:%=.venv-%/installed)
	for version in $(PYTHONS); do .venv-$$version/bin/python $(TEST_SUBSET) || exit; done

# Each lower bound is installed exactly, so one that cannot be installed beside the others fails too.
.venv-lowest/installed: pyproject.toml
	python3.11 -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install -q uv packaging
	.venv-lowest/bin/python tests/support/lower_bounds.py $(EXTRAS) > .venv-lowest/bounds.txt
	.venv-lowest/bin/uv pip install -q -p .venv-lowest -c .venv-lowest/bounds.txt -e '.[$(EXTRAS)]' $(TEST_TOOLS)
	touch $@

# These tests themselves rely on a later NumPy or torch.
TOO_NEW := unit/test_order_statistics.py::test_with_weights_they_invert_the_distribution \
	unit/test_tensor_kinds.py::test_what_a_kind_cannot_do_is_refused \
	integration/contract/test_methods.py::test_table_one_with_weights \
	integration/test_export.py::test_an_export_has_assets_tied_and_narrow_weights_and_the_rows_order \
	integration/test_export.py::test_the_card_has_the_data_the_metrics_the_settings_and_a_place_for_the_use

lowest: .venv-lowest/installed
	.venv-lowest/bin/python $(TEST_SUBSET) $(TOO_NEW:%=--deselect tests/%)

# Any warning fails it: a broken link or anchor, a page that the home page lacks, or a docstring that does not render.
docs: install
	rm -rf build/site build/doctrees
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site --doctree-dir build/doctrees . build/site
	@echo "The manual is in build/site/index.html"

pictures: install
	$(BIN)/pytest -q tests/browser/pictures.py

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
