#!/bin/bash
# Builds the CPU image with no container engine and no image registry. Needs root, buildah and mmdebstrap.
# Usage: docker/build-in-chroot.sh TAG [arguments of buildah build]
set -euo pipefail
cd "$(dirname "$0")/.."
tag=$1
shift

# In place of debian:bookworm-slim, the same system made from Debian's packages. It is kept for the next build.
base=localhost/kvbaton-base
if ! buildah images "$base" &>/dev/null; then
  container=$(buildah from scratch)
  mmdebstrap --quiet --variant=apt --dpkgopt=force-unsafe-io bookworm "$(buildah mount "$container")"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" "$base"
fi

# The build gets this shell's PIP_* settings, and can read the wheels and certificates that they name.
settings=$(mktemp)
trap 'rm "$settings"' EXIT
echo "[global]" >"$settings"
mounts=()
for name in "${!PIP_@}"; do
  words=()
  for word in ${!name}; do
    if [[ $word == /* && -e $word ]]; then
      mounts+=(--volume "$word:/run/pip$word:ro")
      word=/run/pip$word
    fi
    words+=("$word")
  done
  echo "${name#PIP_} = ${words[*]}" >>"$settings"
done

buildah build --isolation chroot --pull-never --file docker/Dockerfile --tag "$tag" --build-arg "BASE=$base" \
  --secret "id=pip,src=$settings" "${mounts[@]}" "$@" .
