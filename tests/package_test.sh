#!/usr/bin/env bash
# Installs a build, moves the prefix, and builds and runs the examples against it.
# usage: package_test.sh BUILD_DIR [FLAGS FOR CMAKE]
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
build=$(cd "${1:?usage: package_test.sh BUILD_DIR}" && pwd)
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$build" --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved"

cache=$(sed -n 's/^KLOSS_CACHE_DIR:PATH=//p' "$build/CMakeCache.txt")
if grep -rIF -e "$source/include" -e "$build" -e "$cache" -e "$work/first" "$work/moved"; then
  echo "The installed package points back to where it was built." >&2
  exit 1
fi

# A request for this release or an earlier one is met, but none for a later or another major one.
for request in 0.2:0 0.1:0 0.0.1:0 0.99:1 1.0:1; do
  mkdir -p "$work/version"
  printf 'cmake_minimum_required(VERSION 3.22)\nproject(p C)\nfind_package(kloss %s REQUIRED COMPONENTS c)\n' \
    "${request%:*}" >"$work/version/CMakeLists.txt"
  status=0
  cmake -S "$work/version" -B "$work/version/build${request%:*}" -Dkloss_DIR="$(dirname "$(find "$work/moved" -name klossConfig.cmake)")" \
    >/dev/null 2>&1 || status=1
  [ $status = "${request#*:}" ] || { echo "find_package(kloss ${request%:*}) gave $status" >&2 && exit 1; }
done
[ -n "$(find "$work/moved" -name libkloss_c.so.0.3)" ]

# From a copy, so that nothing can be found beside the sources.
cp -r "$source/examples" "$work"
for project in examples/c examples; do
  rm -rf "$work/build"
  cmake -S "$work/$project" -B "$work/build" -DCMAKE_PREFIX_PATH="$work/moved" "$@"
  cmake --build "$work/build" --parallel "$(nproc)"
  (cd "$work/build" && ctest --output-on-failure --no-tests=error)
done

program=$work/moved/bin/kloss_perf
[ ! -e "$program" ] || "$program" --rows=4 --vocab=100 --samples=1
