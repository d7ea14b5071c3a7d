#!/bin/sh
# Runs the kernel tests on NEON under qemu, without and with dot-product instructions. Arguments go to pytest.
# `make cross-neon` runs it with the project's environment in PATH.
set -eu
cd "$(dirname "$0")/.."

for tool in aarch64-linux-gnu-g++ qemu-aarch64; do
  if ! command -v $tool >/dev/null; then
    echo "$tool is missing. On Debian or Ubuntu: apt-get install g++-aarch64-linux-gnu qemu-user" >&2
    exit 1
  fi
done

version=$(python -c 'from importlib.metadata import version; print(version("onnxruntime"))')
library=build/arm64-ort/onnxruntime/capi/libonnxruntime.so.$version
if [ ! -f "$library" ]; then
  pip install --quiet --upgrade --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 \
    --target build/arm64-ort "onnxruntime==$version"
fi
cmake --preset cross-arm64 -DORT_LIBRARY="$PWD/$library"
cmake --build build/cross-arm64 --target session_server

# qemu looks here first for any file. ONNX Runtime crashes if it reads the host's description of its processors.
root=build/cross-arm64/root
mkdir -p $root/proc
ln -sfn /usr/aarch64-linux-gnu/lib $root/lib
for index in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$index"
  printf 'CPU variant\t: 0x0\nCPU part\t: 0xd03\nCPU revision\t: 4\n\n'
done >$root/proc/cpuinfo

[ $# -gt 0 ] || set -- -m "kernels and not slow" tests/cpu
# The wheel has no link under the name by which programs ask for the library, so it is preloaded.
server="-L $root -E LD_PRELOAD=$library build/cross-arm64/session_server"
pytest -q -p native.remote_runs --server-isa=neon --server="qemu-aarch64 -cpu cortex-a53 $server" "$@"
pytest -q -p native.remote_runs --server-isa=neon_dot --server="qemu-aarch64 -cpu neoverse-n1 $server" "$@"
