#!/usr/bin/env bash
# Run deploykit as a Windows program under wine, from `export` to `build`.
# Other targets are left out: `zig cc` needs file locks that wine 8 lacks.
# It needs wine, MinGW's gcc, micromamba and the project's .venv. The folder is kept for the next run.
#
#   tests/hosts/windows.sh [FOLDER]
set -euo pipefail
source "$(dirname "$0")/common.sh" "${1:-build/windows-host}"
python=$folder/python

if [ ! -e "$folder/installed" ]; then
    micromamba create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.11 vc14_runtime
    install_packages "$python/Lib/site-packages" --platform win_amd64 colorama
    # Wine 8 lacks the function from which pydantic's Rust gets its random numbers.
    x86_64-w64-mingw32-gcc -shared -x c - -ladvapi32 -o "$python/bcryptprimitives.dll" <<<'
        char SystemFunction036(void *, unsigned long);
        int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }'
    touch "$folder/installed"
fi

write_model
# numpy needs more of the C runtime than wine's own has.
export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=" PYTHONPATH=Z:$root
export PYTHONPYCACHEPREFIX=Z:$folder/bytecode
deploykit() { wine "$python/python.exe" -m deploykit "$@" </dev/null 2>&1 | cat; }
deploykit export deploy.toml -o model.onnx
deploykit quantize model.onnx --calibration calibration -o int8.onnx
deploykit compile int8.onnx -o artifact
deploykit verify artifact --data evaluation
deploykit bench artifact --seconds 0.1 --profile
deploykit build deploy.toml -o built --seconds 0.1
