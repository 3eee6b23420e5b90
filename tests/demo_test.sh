#!/usr/bin/env bash
# Checks that the demo learns, reads text from Windows too, and follows the same curve on several ranks.
# usage: demo_test.sh PROGRAM [MPI LAUNCHER WITH ITS FLAGS]
set -euo pipefail

program=${1:?usage: demo_test.sh PROGRAM [LAUNCHER...]}
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export OMP_PROC_BIND=false

fail() { echo "$*" >&2 && exit 1; }
losses() { "$@" | awk '$1 == "step" { print $4 }'; }

for ((i = 0; i < 200; ++i)); do
  echo "Das Wort $((i % 7)) folgt на слово $((i % 11)), 言葉は続く。"
done >"$work/plain.txt"
losses "$program" "$work/plain.txt" >"$work/plain"
awk '{ loss[NR] = $1 } END { exit !(NR == 20 && loss[10] < loss[1] && loss[20] < loss[11]) }' \
  "$work/plain" || fail "The loss and the divergence do not both fall."

{ printf '\xef\xbb\xbf' && sed 's/$/\r/' "$work/plain.txt"; } >"$work/windows.txt"
losses "$program" "$work/windows.txt" | cmp - "$work/plain" || fail "The Windows text trains differently."

: >"$work/empty.txt"
iconv -f UTF-8 -t UTF-16 "$work/plain.txt" >"$work/wide.txt"
for name in empty missing wide; do
  ! "$program" "$work/$name.txt" 2>"$work/error" || fail "The $name file is accepted."
  grep -F "$name.txt" "$work/error" || fail "The message does not name the $name file."
done

[ $# -gt 0 ] || exit 0
losses "$@" "$program" --mpi "$work/plain.txt" | paste - "$work/plain" |
  awk 'NF != 2 || ($1 - $2) ^ 2 > (0.01 * $2 + 2e-4) ^ 2 { print; bad = 1 } END { exit bad }' ||
  fail "The ranks' curve differs from one rank's."
