#!/usr/bin/env bash
# Installs Poetry and the locked packages into .venv, unless they are there already.
# Usage: setup.sh [EXTRA...], of diffusers, genai, llamacpp, openvino, ray, serve, tensorrt and tensorrt-rtx.
# Where there is an NVIDIA GPU it also tries the tensorrt extra, once.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
stamp=$venv/installed-from
wanted="$root $(cat "$root/poetry.lock" "$root/pyproject.toml" | cksum)"

fail() {
    echo "photofinish: $1" >&2
    exit 1
}

is_current() {
    [[ -f $1 && $(<"$1") == "$wanted" ]]
}

poetry_install() {
    VIRTUAL_ENV=$venv POETRY_KEYRING_ENABLED=false \
        "$venv/poetry/bin/python" -m poetry --directory "$root" install --no-interaction "$@" >&2
}

install_base() {
    local python='' candidate folder
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
            python=$candidate
            break
        fi
    done
    [[ -n $python ]] || fail "Python 3.11, 3.12 or 3.13 is needed; install one, or point PYTHON at it"

    rm -f "$stamp"*
    echo "Setting up $venv: about 3.4 GB to download (mostly PyTorch's CUDA libraries), 6.5 GB on disk." >&2
    # Poetry has an environment of its own, so that the locked packages cannot replace its libraries.
    for folder in "$venv" "$venv/poetry"; do
        "$python" -m venv "$folder" >&2 ||
            fail "$python cannot create a virtual environment; on Debian or Ubuntu, install python3-venv"
    done
    "$venv/poetry/bin/python" -m pip install --quiet 'poetry>=2.2,<3' >&2 ||
        fail "cannot install Poetry; check the network and run this again"
    ln -sf ../poetry/bin/poetry "$venv/bin/poetry"
    poetry_install ||
        fail "cannot install the locked packages; check the network and free disk space, and run this again"
    # Compiles the libraries' bytecode once instead of in every run, and proves the installation.
    PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -P "$root/scripts/compile_bytecode.py"
    PYTHONDONTWRITEBYTECODE='' "$venv/bin/python" -P -m photofinish list >/dev/null
    echo "$wanted" >"$stamp"
}

[[ -x $venv/bin/python ]] && is_current "$stamp" || install_base

for extra in "$@"; do
    is_current "$stamp-$extra" && continue
    case $extra in
    genai | llamacpp) "$venv/bin/python" "$root/scripts/install_engine.py" "$extra" >&2 ;;
    *) poetry_install --extras "$extra" ;;
    esac || fail "cannot install the $extra extra; check its name, the network and free disk space"
    echo "$wanted" >"$stamp-$extra"
done

if ! is_current "$venv/tried-tensorrt" && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    echo "Found an NVIDIA GPU, so installing TensorRT: several GB more, from NVIDIA." >&2
    poetry_install --extras tensorrt ||
        echo "photofinish: TensorRT did not install, so its rows will be unavailable and the" \
            "rest will run; to try again: bash scripts/setup.sh tensorrt" >&2
    echo "$wanted" >"$venv/tried-tensorrt"
fi
