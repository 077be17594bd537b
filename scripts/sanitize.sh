#!/usr/bin/env bash
# Builds with clang's sanitizers, below build/, and runs the checks that are named.
#   address   every C++ test under ASan and UBSan
#   thread    the concurrency tests under TSan, in a build without CUDA
#   fuzz      libFuzzer on each of READERS for FUZZ_SECONDS, seeded from the tests' files
# What a fuzzer finds is kept in build/fuzz, and so is its corpus.
set -euo pipefail
cd "$(dirname "$0")/.."

jobs=${JOBS:-$(nproc)}

# Usage: compile FOLDER SANITIZERS CUDA TARGET
compile() {
  cmake -S . -B "build/$1" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER=clang++-22 \
    -DPython_EXECUTABLE="$PWD/.venv/bin/python" -DBURNISH_PYTHON=OFF -DBURNISH_TESTS=ON \
    -DBURNISH_SANITIZE="$2" -DBURNISH_CUDA="$3"
  cmake --build "build/$1" -j "$jobs" --target "$4"
}

fuzz() {
  local folder=build/fuzz/$1
  mkdir -p "$folder/corpus"
  if build/address/tests/cpp/burnish_fuzz "--reader=$1" "-max_total_time=${FUZZ_SECONDS:-600}" \
    -max_len=32768 -timeout=30 -rss_limit_mb=4096 -malloc_limit_mb=1000000000 \
    "-artifact_prefix=$folder/" "$folder/corpus" "build/fuzz/seeds/$1" >"$folder/log" 2>&1; then
    echo "$1: $(tail -1 "$folder/log")"
  else
    echo "$1: FAILED; see $folder/log" && return 1
  fi
}
export -f fuzz

# A failed allocation is an error that the library reports.
export ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=2048
export UBSAN_OPTIONS=print_stacktrace=1
for check in "${@:?usage: $0 address|thread|fuzz ...}"; do
  case $check in
    address)
      compile address address,undefined,fuzzer-no-link ON burnish_tests
      seq 0 15 | xargs -P "$jobs" -I '{}' env GTEST_TOTAL_SHARDS=16 'GTEST_SHARD_INDEX={}' \
        build/address/tests/cpp/burnish_tests --gtest_brief=1
      ;;
    thread)
      compile thread thread OFF burnish_tests
      build/thread/tests/cpp/burnish_tests --gtest_brief=1 --gtest_filter='Concurrency*:Shared*'
      ;;
    fuzz)
      compile address address,undefined,fuzzer-no-link ON burnish_fuzz
      .venv/bin/python tests/python/fuzz_seeds.py build/fuzz/seeds
      xargs -n 1 -P "$jobs" bash -c 'fuzz "$0"' <<<"${READERS:-onnx engine cache tensor log}"
      ;;
    *) echo "error: \"$check\" is not a check; use address, thread or fuzz" >&2 && exit 2 ;;
  esac
done
