#!/usr/bin/env bash
# A build for the CPU warns on a machine with a GPU, even on a terminal from which pip hides its output.
set -euo pipefail

notice=$(cd "$(dirname "$0")/.." && pwd)/cmake/NoticeUnusedGpu.cmake
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

shown() {
  printf '#!/bin/sh\necho "%s"\n' "$1" >"$work/nvidia-smi"
  chmod +x "$work/nvidia-smi"
  PATH=$work:$PATH script -qec "cmake -DSKBUILD=2 -P '$notice' >/dev/null 2>&1" /dev/null </dev/null
}

[[ $(shown 'GPU 0: NVIDIA H100 (UUID: GPU-0)') == *"CPU only"*"NVIDIA H100,"*CMAKE_PREFIX_PATH* ]]
[ -z "$(shown 'No devices were found')" ]
