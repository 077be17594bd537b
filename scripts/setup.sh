#!/usr/bin/env bash
# Installs whatever is missing: Debian packages, then Python packages into .venv.
#   scripts/setup.sh build    what the library, the command and the demo need
#   scripts/setup.sh test     also the tests' references, the linters and the sanitizers
set -euo pipefail
cd "$(dirname "$0")/.."

level=${1:-build}
mapfile -t packages < <(grep -v '^#' requirements/debian.txt)
packages+=(ca-certificates ccache)
case $level in
  build) ;;
  test) packages+=(librapidcheck-dev libgtest-dev libgmock-dev clang-tidy-22 clang-format-19
    libclang-rt-22-dev chromium chromium-driver fonts-dejavu-core) ;;
  *) echo "usage: $0 [build|test]" >&2 && exit 2 ;;
esac

install_system_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian. Install the equivalents of: ${packages[*]}" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

create_venv() {
  local python
  for python in ${PYTHON:-python3 python3.12 python3.11 /usr/bin/python3}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$python" -m venv .venv
      return
    fi
  done
  echo "error: Python 3.11 or later was not found; set PYTHON to one" >&2
  exit 1
}

install_python_packages() {
  [[ -x .venv/bin/python ]] || create_venv
  local stamp=.venv/.requirements-$level wanted
  wanted=$(cat requirements/*.txt | sha256sum)
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return
  echo "Installing requirements/$level.txt into .venv"
  [[ -x .venv/bin/pip3 ]] || .venv/bin/python -m ensurepip >/dev/null
  local install=(.venv/bin/python -m pip install --quiet --no-compile --disable-pip-version-check)
  "${install[@]}" --no-warn-conflicts -r "requirements/$level.txt"
  "${install[@]}" --no-deps -r requirements/alone.txt
  echo "$wanted" >"$stamp"
}

install_system_packages
install_python_packages
