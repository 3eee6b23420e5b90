#!/usr/bin/env bash
# Builds an example in a project that takes kloss by add_subdirectory, as a shared library and with
# no transport; then tests the install of that.
# usage: subdirectory_test.sh [FLAGS FOR CMAKE]
set -euo pipefail

source=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cat >"$work/CMakeLists.txt" <<TEXT
cmake_minimum_required(VERSION 3.22)
project(parent LANGUAGES CXX)
add_subdirectory("$source" kloss)
add_executable(example "$source/examples/fused_distillation.cpp")
target_link_libraries(example PRIVATE kloss::kloss)
TEXT
cmake -S "$work" -B "$work/build" -DBUILD_SHARED_LIBS=ON -DKLOSS_ENABLE_MPI=OFF -DKLOSS_ENABLE_NCCL=OFF "$@"
cmake --build "$work/build" --parallel "$(nproc)"
"$work/build/example"
"$source/tests/package_test.sh" "$work/build" -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON "$@"
