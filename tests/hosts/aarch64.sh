#!/usr/bin/env bash
# Run deploykit as an AArch64 Linux program under qemu: a `build`, which takes a model from export to its report.
# It needs qemu-user, libc6-arm64-cross, micromamba and the project's .venv. The folder is kept for the next run.
#
#   tests/hosts/aarch64.sh [FOLDER]
set -euo pipefail
source "$(dirname "$0")/common.sh" "${1:-build/aarch64-host}"
packages=$folder/packages

if [ ! -e "$folder/installed" ]; then
    micromamba create --yes --quiet --prefix "$folder/python" --platform linux-aarch64 --channel conda-forge python=3.11 libstdcxx
    install_packages "$packages" --platform=manylinux_2_{17,26,27,28,34}_aarch64 --platform manylinux2014_aarch64
    # zig starts copies of itself, which qemu cannot follow. This machine's own zig makes the same files.
    rm -r "$packages/ziglang" && ln -s "$root"/.venv/lib/python*/site-packages/ziglang "$packages"
    mkdir -p "$folder/system/proc" && ln -sfn /usr/aarch64-linux-gnu/lib "$folder/system/lib"
    printf 'processor\t: 0\nFeatures\t: fp asimd fphp asimdhp asimddp\nCPU implementer\t: 0x41\nCPU part\t: 0xd0b\n\n' >"$folder/system/proc/cpuinfo"
    cat >"$packages/sitecustomize.py" <<'END'
import os, subprocess

def start(self, command, *more, start=subprocess.Popen.__init__, **options):
    """This machine's kernel cannot start an AArch64 program by itself."""
    is_arm = os.path.isfile(command[0]) and open(command[0], "rb").read(19)[18:] == b"\xb7"
    start(self, ["qemu-aarch64"] * is_arm + list(command), *more, **options)

subprocess.Popen.__init__ = start
END
    touch "$folder/installed"
fi

write_model
export QEMU_LD_PREFIX=$folder/system QEMU_CPU=cortex-a76 PYTHONPATH=$root:$packages
qemu-aarch64 "$folder/python/bin/python3.11" -m deploykit build deploy.toml -o built --seconds 0.1
