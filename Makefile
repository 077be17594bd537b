# Each target first installs what it needs. The results go into .venv.

JOBS ?= $(shell nproc)
BIN := .venv/bin
# The tests start many interpreters, and each would compile all of torch or Ray again.
unexport PYTHONDONTWRITEBYTECODE
export ORT_DISABLE_TELEMETRY := 1
MODELS := pretrained or full_size
CXX_FOLDERS := include src cli python examples tests/cpp
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.h' -o -name '*.cpp' -o -name '*.cuh')

# $(call configure,ON|OFF): whether to build the C++ tests.
configure = cmake -S . -B build -G Ninja --log-level=WARNING \
	-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -DBURNISH_CUDA=ON -DBURNISH_TESTS=$(1)
install = cmake --build build -j $(JOBS) && cmake --install build --prefix .venv >/dev/null

.PHONY: build setup demo build-tests test test-models test-gpu test-packages sanitize fuzz lint format
.NOTPARALLEL:

build:
	scripts/setup.sh build
	$(call configure,OFF)
	$(install)

setup:
	scripts/setup.sh test

demo: build
	$(BIN)/python examples/sentence_similarity.py

build-tests: setup
	$(call configure,ON)
	$(install)

test: build-tests
	seq 0 7 | xargs -P $(JOBS) -I '{}' env GTEST_TOTAL_SHARDS=8 'GTEST_SHARD_INDEX={}' \
		build/tests/cpp/burnish_tests --gtest_brief=1
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal -m 'not ($(MODELS) or packaging)'

# Whole models, most of them downloaded. Each prints its error.
test-models: build-tests
	$(BIN)/python -m pytest -s -m '$(MODELS)'

test-gpu: build-tests
	cmake --install build --prefix .venv --component tests >/dev/null
	scripts/test-gpu.sh .venv

# Builds the last commit with pip, and uses it from empty environments.
test-packages: build-tests
	$(BIN)/python -m pytest -s -m packaging

sanitize: setup
	scripts/sanitize.sh address thread

fuzz: build-tests
	scripts/sanitize.sh fuzz

# clang-tidy reads the generated headers, so this builds first.
lint: build-tests
	@echo clang-format; clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-tidy; $(BIN)/python scripts/tidy.py build $(JOBS)

format: setup
	@clang-format-19 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
