#!/usr/bin/env bash
# usage: with_gencodes.sh GENCODE... -- COMMAND...
# Runs a compiler's command for these architectures, in place of Kokkos's. Kokkos's nvcc_wrapper
# takes only one such flag, so the others reach nvcc through its environment.
set -euo pipefail

first=$1
shift
while [ "$1" != -- ]; do
  NVCC_APPEND_FLAGS="${NVCC_APPEND_FLAGS:-} $1"
  shift
done
shift
export NVCC_APPEND_FLAGS
exec "${@/#-arch=*/$first}"
