#!/usr/bin/env bash
# Unpacks Kokkos and Kokkos Kernels from the distribution's `trilinos` source package into
# DIRECTORY/kokkos and DIRECTORY/kokkos-kernels. apt works on private lists, so this needs no root
# and leaves the system's configuration alone.
set -euo pipefail

destination=${1:?usage: fetch_debian_kokkos.sh DIRECTORY}
mkdir -p "$destination"
work=$(mktemp -d "$destination/download.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,cache,parts,unpacked}

# shellcheck source=/dev/null
codename=$(. /etc/os-release && echo "${UBUNTU_CODENAME:-$VERSION_CODENAME}")
# Debian keeps trilinos in main, Ubuntu in universe. The $(...) fields are apt's, not the shell's.
# shellcheck disable=SC2016
apt-get indextargets --no-release-info --format '$(REPO_URI) $(RELEASE) $(COMPONENT)' \
  'Created-By: Packages' |
  awk -v release="$codename" '$2 == release && ($3 == "main" || $3 == "universe") { print "deb-src", $0 }' |
  sort -u >"$work/sources.list"
if [ ! -s "$work/sources.list" ]; then
  echo "apt knows no mirror of $codename, so the trilinos source package cannot be found." >&2
  exit 1
fi

private=(-o "Dir::Etc::SourceList=$work/sources.list" -o "Dir::Etc::SourceParts=$work/parts"
  -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
# A third party's mirror of the same release may have no sources: only the download must succeed.
apt-get "${private[@]}" -q update || true
(cd "$work" && apt-get "${private[@]}" -q source --download-only trilinos)

tar -xf "$work"/trilinos_*.orig.tar.* -C "$work/unpacked" --strip-components=2 --wildcards \
  --no-wildcards-match-slash '*/packages/kokkos' '*/packages/kokkos-kernels'
for package in kokkos kokkos-kernels; do
  rm -rf "${destination:?}/$package"
  mv "$work/unpacked/$package" "$destination/$package"
done
