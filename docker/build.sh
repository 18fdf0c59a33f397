#!/usr/bin/env bash
# docker/build.sh REGISTRY TARGET...  Builds each target; with a registry, pushes it and prints its config line.
# ENGINE is docker or podman, BASE replaces the base image, and BUILD_FLAGS go to the build.
# Google's machines are x86, whatever this one is; PLATFORM says otherwise.
set -euo pipefail
cd "$(dirname "$0")/.."
registry=$1
shift
engine=${ENGINE:-$(docker info >/dev/null 2>&1 && echo docker || echo podman)}

for target in "$@"; do
  name=scanshard-$target option=${target//-/_}_image
  if [[ $target == default ]]; then name=scanshard option=image; fi
  # shellcheck disable=SC2086
  "$engine" build --platform "${PLATFORM:-linux/amd64}" --target "$target" --tag "$name:latest" ${BASE:+--build-arg "BASE=$BASE"} ${BUILD_FLAGS:-} . >&2
  [[ -n $registry ]] || continue

  "$engine" tag "$name:latest" "$registry/$name:latest"
  if [[ $engine == *podman ]]; then
    digest_file=$(mktemp)
    "$engine" push --digestfile "$digest_file" "$registry/$name:latest" >&2
    digest=$(cat "$digest_file" && rm "$digest_file")
  else
    digest=$("$engine" push "$registry/$name:latest" | tee /dev/stderr | grep -o 'sha256:[0-9a-f]\{64\}' | tail -n 1)
  fi
  echo "$option: $registry/$name@$digest  # $target"
done
