#!/usr/bin/env bash
# Installs those of the named Debian packages that are missing. Elsewhere it only lists them.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "== This system has no apt. Going on as if it had the equivalents of: $*"
  exit 0
fi

missing=()
for package in "$@"; do
  # shellcheck disable=SC2016 # the field is dpkg's, not the shell's
  status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null || true)
  [[ $status == installed* ]] || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
if [ "$(id -u)" != 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
echo "== Installing with apt: ${missing[*]}"
"${as_root[@]}" apt-get -q update
"${as_root[@]}" apt-get -q install --yes --no-install-recommends "${missing[@]}"
