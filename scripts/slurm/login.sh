#!/usr/bin/env bash
# Runs a command in a mount namespace in which the cluster's user exists and can reach some directories.
# Usage: login.sh DATA DIRECTORY... -- COMMAND...
set -euo pipefail
data=$1
shift
directories=()
while [ "$1" != -- ]; do
    directories+=("$1")
    shift
done
shift

view=$data/view
mkdir -p "$view"
mount -t tmpfs -o mode=755 tmpfs "$view"
for name in passwd group; do
    cat /etc/$name "$data/etc/$name" >"$view/$name"
    mount --bind "$view/$name" /etc/$name
done

# A directory may be below a private one, such as root's home. That is covered by an empty directory, so that the rest
# of it stays hidden.
for directory in "${directories[@]}"; do
    mkdir -p "$view/all$directory"
    mount --bind "$directory" "$view/all$directory"
done
for directory in "${directories[@]}"; do
    parent=$directory
    while parent=$(dirname "$parent") && [ "$parent" != / ]; do
        if [ -d "$parent" ] && [ -z "$(find "$parent/" -maxdepth 0 -perm -o=x)" ]; then
            mount -t tmpfs -o mode=755 tmpfs "$parent"
        fi
    done
    if [ ! -d "$directory" ]; then
        mkdir -p "$directory"
        mount --bind "$view/all$directory" "$directory"
    fi
done
cd "$PWD"
exec "$@"
