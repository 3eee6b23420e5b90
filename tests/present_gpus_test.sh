#!/usr/bin/env bash
# What a build makes of this machine's GPUs, with a mock of nvidia-smi.
set -euo pipefail

scripts=$(cd "$(dirname "$0")/.." && pwd)/cmake
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat >"$work/choose.cmake" <<TEXT
cmake_minimum_required(VERSION 3.22)
include($scripts/PresentGpus.cmake)
include($scripts/CudaArchitectures.cmake)
if(KOKKOS)
  kloss_choose_architectures(\${KOKKOS} "75;80;86;89;90;100;120" "\${KLOSS_PRESENT_GPUS}")
else()
  kloss_expect_no_gpu()
endif()
message("built for [\${KLOSS_ARCHITECTURES}] \${KLOSS_GENCODES}")
TEXT

# usage: expect STATUS PATTERN GPUS [FLAG...]
expect() {
  local wanted=$1 pattern=$2 status=0 shown
  printf '#!/bin/sh\nprintf "%s"\n' "$3" >"$work/nvidia-smi"
  chmod +x "$work/nvidia-smi"
  shift 3
  shown=$(PATH=$work:$PATH cmake "$@" -P "$work/choose.cmake" 2>&1 | tr -s ' \n' ' ') || status=$?
  if [[ $status != "$wanted" || ! $shown =~ $pattern ]]; then
    echo "With $*, expected $wanted and $pattern, but got $status and $shown"
    exit 1
  fi
}

# Without a Kokkos for the GPU, pip stops and CMake warns.
expect 1 'no Kokkos with CUDA.*CMAKE_PREFIX_PATH.*KLOSS_ALLOW_CPU_ONLY' '9.0\n' -DSKBUILD=2
expect 0 'Warning.*no Kokkos with CUDA' '9.0\n'
expect 0 '^built for' '9.0\n' -DSKBUILD=2 -DKLOSS_ALLOW_CPU_ONLY=ON
expect 0 '^built for' 'No devices were found' -DSKBUILD=2
expect 1 'built for 90, and starts on no GPU of 80' '8.0\n' -DSKBUILD=2 -DKOKKOS=90

expect 0 '^built for \[80;90\]' '9.0\n8.0\n9.0\n' -DKOKKOS=80
expect 0 '^built for \[80\]' '' -DKOKKOS=80
expect 0 '^built for \[120\].*compute_90,code=sm_120.*code=compute_90' '12.1\n' -DKOKKOS=80
expect 0 '^built for \[80;89;90;100;120\].*compute_80,code=sm_89' '7.5\n' -DKOKKOS=80 -DKLOSS_CUDA_ARCHITECTURES=all
expect 0 '^built for \[86;100\]' '' -DKOKKOS=80 -DKLOSS_CUDA_ARCHITECTURES=100,86
expect 1 'has 90a, and this nvcc' '' -DKOKKOS=80 -DKLOSS_CUDA_ARCHITECTURES=90a
expect 1 'has 80, but this Kokkos was built for 90' '' -DKOKKOS=90 -DKLOSS_CUDA_ARCHITECTURES=all
