#!/usr/bin/env bash
# Runs the tests of values on emulated processors, each of which must get its own kernels.
# usage: older_processors_test.sh QEMU KLOSS_TESTS
set -euo pipefail

for case in Nehalem:128-bit Haswell:AVX2; do
  KLOSS_EXPECTED_INSTRUCTIONS=${case#*:} OMP_NUM_THREADS=1 "$1" -cpu "${case%:*}" "$2" --gtest_brief=1 \
    --gtest_filter='HostKernels.*:*KnownAnswers.*'
done
