#!/usr/bin/env bash
# Run deploykit as a Windows program under wine, from `export` to `verify`.
# It needs wine, MinGW's gcc, micromamba and the project's .venv. The folder is kept for the next run.
#
#   tests/hosts/windows.sh [FOLDER]
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
folder=$(realpath -m "${1:-$root/build/windows-host}")
python=$folder/python

if [ ! -e "$folder/installed" ]; then
    micromamba create --yes --quiet --prefix "$python" --platform win-64 --channel conda-forge python=3.11 vc14_runtime
    "$root/.venv/bin/python" -c "import tomllib; print(*tomllib.load(open('$root/pyproject.toml', 'rb'))['project']['dependencies'], 'colorama', sep='\n')" >"$folder/requirements.txt"
    "$root/.venv/bin/pip" install --quiet --platform win_amd64 --python-version 3.11 --only-binary :all: \
        --target "$python/Lib/site-packages" --constraint "$root/requirements-dev.txt" --requirement "$folder/requirements.txt"
    # Wine 8 lacks the function from which pydantic's Rust gets its random numbers.
    x86_64-w64-mingw32-gcc -shared -x c - -ladvapi32 -o "$python/bcryptprimitives.dll" <<<'
        char SystemFunction036(void *, unsigned long);
        int ProcessPrng(void *bytes, unsigned long long count) { return SystemFunction036(bytes, count); }'
    touch "$folder/installed"
fi

# numpy needs more of the C runtime than wine's own has.
export WINEPREFIX=$folder/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=" PYTHONPATH=Z:$root
export PYTHONPYCACHEPREFIX=Z:$folder/bytecode
deploykit() { wine "$python/python.exe" -m deploykit "$@" </dev/null 2>&1 | cat; }
source "$root/tests/hosts/commands.sh"
