#!/usr/bin/env bash
# Runs every GPU test from an install tree, and fails if there is no GPU.
#   scripts/test-gpu.sh PREFIX [PYTEST-ARGUMENT ...]
# PREFIX needs `cmake --install build --prefix PREFIX`, and the same with `--component tests`.
# If PREFIX is not a virtual environment, PYTHON names the interpreter that it was built for.
# Its onnx, onnxruntime and ml-dtypes are the references, and must be those of requirements/test.txt.
# STEPS picks among "cpp python full-size pretrained sanitizer".
# MODES picks among "whole limited". The second makes the card stand in for one with compute
# capability 8.6 and 99 KB of shared memory.
# SANITIZER_TOOLS picks compute-sanitizer's tools.
# JOBS tests run at once. More than 1 needs pytest-xdist.
set -uo pipefail

prefix=$(realpath -e "${1:?usage: $0 PREFIX [PYTEST-ARGUMENT ...]}") || exit 2
shift
cd "$(dirname "$0")/.." || exit 2

python=$prefix/bin/python
[[ -x $python ]] || python=${PYTHON:-python3}
packages=("$prefix"/lib/python3*/site-packages)
export PYTHONPATH=${packages[0]}${PYTHONPATH:+:$PYTHONPATH}
PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

"$python" -c '
import sys, burnish
if "cuda:0" not in burnish.available_devices():
    sys.exit("error: no GPU was found; `make test` runs the tests that need none")' || exit 1

failed=()
step() {
  local name=$1 start=$SECONDS
  shift
  echo "== $name"
  "$@" || failed+=("$name")
  echo "== $name took $((SECONDS - start)) s"
}

jobs=${JOBS:-1}

# Usage: cpp_tests EXCLUDED-PATTERNS [WRAPPER ...]. Small shards keep every job busy to the end.
cpp_tests() {
  local shards=$((jobs == 1 ? 1 : 2 * jobs))
  seq 0 $((shards - 1)) | xargs -P "$jobs" -I '{}' \
    env GTEST_TOTAL_SHARDS=$shards 'GTEST_SHARD_INDEX={}' "${@:2}" "$prefix/bin/burnish_tests" \
    "--gtest_filter=*cuda*:*Cuda*-$1" --gtest_brief=1
}

pytest=("$python" -m pytest tests/python -qs "$@")
((jobs == 1)) || pytest+=(-n "$jobs" --maxschedchunk 1)

run_step() {
  case $1 in
    cpp) step "C++ tests, $mode" cpp_tests '*emulated*' ;;
    python) step "Python tests, $mode" "${pytest[@]}" -m 'gpu and not full_size and not pretrained' ;;
    full-size) step "Full-size models, $mode" "${pytest[@]}" -m 'gpu and full_size' ;;
    pretrained) step "Pretrained models, $mode" "${pytest[@]}" -m 'gpu and pretrained' ;;
    sanitizer)
      # The tuner and the error tests expect some driver calls to fail. The tests that repeat a run
      # 1,000 times or more would take too long, and have no kernels of their own.
      for tool in ${SANITIZER_TOOLS:-memcheck}; do
        step "compute-sanitizer $tool, $mode" cpp_tests '*emulated*:*Repeat.*:*TenThousand*' \
          compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no
      done
      ;;
    *) echo "error: \"$1\" is not a step; use cpp, python, full-size, pretrained or sanitizer" >&2 && exit 2 ;;
  esac
}

for mode in ${MODES:-whole limited}; do
  case $mode in
    whole) unset BURNISH_CUDA_LIMITS ;;
    limited) export BURNISH_CUDA_LIMITS=capability=8.6,shared_kb=99 ;;
    *) echo "error: \"$mode\" is not a mode; use whole or limited" >&2 && exit 2 ;;
  esac
  for name in ${STEPS:-cpp python full-size pretrained sanitizer}; do run_step "$name"; done
done

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "Every step passed."
