#!/usr/bin/env bash
# Adds an enumerator to a copy of the headers, and expects each dispatch on it not to compile.
# usage: dispatch_test.sh COMPILER [THE BUILD'S FLAGS]
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for case in Divergence:terms/divergences.hpp Type:simd/storage.hpp; do
  cp -r "$source/include/kloss" "$work"
  sed -i "s/^enum class ${case%:*} {/& unheard_of,/" "$work"/kloss/*.hpp
  echo "#include \"${case#*:}\"" >"$work/file.cpp"
  if "$@" -std=c++20 -fsyntax-only -I"$work" -I"$source/src" "$work/file.cpp" 2>"$work/log"; then
    echo "${case#*:} compiles without a case for a new ${case%:*}." >&2
    exit 1
  fi
  grep -q 'error.*unheard_of' "$work/log"
done
