# Each target first installs what it needs. The results go into .venv.

JOBS ?= $(shell nproc)
BIN := .venv/bin
SLOW := pretrained or full_size
CXX_FOLDERS := include src cli python examples tests/cpp
CXX_FILES = $(shell find $(CXX_FOLDERS) -name '*.h' -o -name '*.cpp' -o -name '*.cuh')

# $(call configure,ON|OFF): whether to build the C++ tests.
configure = cmake -S . -B build -G Ninja --log-level=WARNING \
	-DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -DBURNISH_TESTS=$(1)
install = cmake --build build -j $(JOBS) && cmake --install build --prefix .venv >/dev/null

.PHONY: build setup demo build-tests test test-models test-gpu lint format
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
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal -m 'not ($(SLOW))'

# Whole models, most of them downloaded. Each prints its error.
test-models: build-tests
	$(BIN)/python -m pytest -s -m '$(SLOW)'

test-gpu: build-tests
	cmake --install build --prefix .venv --component tests >/dev/null
	scripts/test-gpu.sh .venv

# clang-tidy reads the generated headers, so this builds first.
lint: build-tests
	@echo clang-format; clang-format-19 --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-tidy; ls -S $(filter %.cpp,$(CXX_FILES)) | xargs -P $(JOBS) -n 1 clang-tidy-22 -p build \
		--quiet --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics

format: setup
	@clang-format-19 -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
