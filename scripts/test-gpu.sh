#!/usr/bin/env bash
# Runs every GPU test from an install tree, and fails if there is no GPU.
#   scripts/test-gpu.sh PREFIX [PYTEST-ARGUMENT ...]
# PREFIX needs `cmake --install build --prefix PREFIX`, and the same with `--component tests`.
# If PREFIX is not a virtual environment, PYTHON names the interpreter that it was built for.
# STEPS picks among "cpp python full-size pretrained sanitizer".
# SANITIZER_TOOLS picks compute-sanitizer's tools.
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

cpp_tests=("$prefix/bin/burnish_tests" '--gtest_filter=*cuda*:*Cuda*-*emulated*' --gtest_brief=1)
for name in ${STEPS:-cpp python full-size pretrained sanitizer}; do
  case $name in
    cpp) step "C++ tests" "${cpp_tests[@]}" ;;
    python) step "Python tests" "$python" -m pytest tests/python -qs -m 'gpu and not full_size and not pretrained' "$@" ;;
    full-size) step "Full-size models" "$python" -m pytest tests/python -qs -m 'gpu and full_size' "$@" ;;
    pretrained) step "Pretrained models" "$python" -m pytest tests/python -qs -m 'gpu and pretrained' "$@" ;;
    sanitizer)
      # The tuner and the error tests expect some driver calls to fail.
      for tool in ${SANITIZER_TOOLS:-memcheck}; do
        step "compute-sanitizer $tool" compute-sanitizer --tool "$tool" --error-exitcode 1 \
          --report-api-errors no "${cpp_tests[@]}"
      done
      ;;
    *) echo "error: \"$name\" is not a step; use cpp, python, full-size, pretrained or sanitizer" >&2 && exit 2 ;;
  esac
done

if ((${#failed[@]})); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "Every step passed."
