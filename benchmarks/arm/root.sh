#!/bin/sh
# Unpack Debian 12's arm64 Python and the peers' aarch64 wheels into a folder, for `python -m benchmarks.arm.counts`.
# It installs nothing on this machine.
set -eu
mkdir -p "${1:-build/benchmarks/arm64}/apt/lists/partial"
ncnn=$(grep '^ncnn' "$(dirname "$0")/../requirements.txt")
cd "${1:-build/benchmarks/arm64}"

touch apt/status
apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache=$PWD/apt"
apt="$apt -o Dir::State::lists=$PWD/apt/lists -o Dir::State::status=$PWD/apt/status"
$apt update
(cd apt && $apt download python3.11-minimal libpython3.11-minimal libpython3.11-stdlib \
    libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 libffi8 libssl3)
for package in apt/*.deb; do dpkg -x "$package" .; done

pip install -q --no-deps --only-binary :all: --python-version 3.11 --target site \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    $(pip freeze | grep -E '^(numpy|onnxruntime)==') "$ncnn"
