#!/usr/bin/env bash
# Tries Tapster on an NVIDIA machine that has no network, but Python, CMake and the CUDA toolkit.
#
#   bench/nvidia.sh pack [PYTHON_VERSION]   with a network: gathers all else in bench/results/nvidia
#   bench/nvidia.sh build                   there: installs that, and compiles llama.cpp
#   bench/nvidia.sh test                    runs the tests of splicing, healing and speculation
#   bench/nvidia.sh report [MODEL.gguf]     prints `tapster check --report`, and llama-server's waits
#   bench/nvidia.sh all [MODEL.gguf]        does the last three
#
# With no model, it makes one with Gemma 4's shape and random weights, whose drift means nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
kit="$PWD/bench/results/nvidia"
work="${TMPDIR:-/tmp}/tapster-nvidia"

pack() {
    local source
    source="$(uv run python -c 'from tests.support.llama_source import *; print(package_source())')"
    mkdir -p "$kit"
    tar -C "$source/.." -cJf "$kit/source.tar.xz" \
        --exclude={.git,docs,media,benches,examples,tests,'ggml-vocab-[!q]*','*qwen35*.gguf'} \
        --exclude=ggml/src/ggml-{cann,hexagon,metal,opencl,openvino,sycl,vulkan,webgpu} \
        "${source##*/}/vendor/llama.cpp"
    uv build --quiet --wheel --clear --out-dir "$kit/wheels"
    uv run python -m pip download --quiet --only-binary :all: --python-version "${1:-3.12}" \
        --dest "$kit/wheels" "$kit"/wheels/tapster-*.whl pytest pytest-xdist hypothesis
    du -sh "$kit"
}

[[ ${1:-} == pack ]] && { pack "${@:2}"; exit; }

export XDG_CACHE_HOME="$work" XDG_DATA_HOME="$work" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export PYTHONPATH="$work/packages" CMAKE_ARGS="${CMAKE_ARGS:--DGGML_CUDA=ON}"

peer() {
    python3 -c 'from bench.peer import program; print(program("llama-server").parent)' | tail -n 1
}

build() {
    mkdir -p "$work/tapster-bench"
    python3 -m pip install --quiet --no-index --no-deps --upgrade --target "$work/packages" \
        "$kit"/wheels/*.whl
    tar -C "$work/tapster-bench" -xf "$kit/source.tar.xz"
    peer
}

splice_tests() {
    LLAMA_CPP_LIB_PATH="$(peer)" python3 -m pytest -q --slow tests/native/speculation \
        tests/native/cache/test_{splicing,editing,architectures,tiers,prices}.py
}

report() {
    LLAMA_CPP_LIB_PATH="$(peer)" python3 -m bench.beside "$@"
}

case "${1:-}" in
    build) build ;;
    test) splice_tests ;;
    report) report "${@:2}" ;;
    all)
        build
        status=0
        splice_tests || status=$?
        report "${@:2}"
        exit "$status"
        ;;
    *) sed -n '2,10s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
