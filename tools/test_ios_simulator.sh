#!/bin/sh
# Runs the kernel tests in the iOS simulator of a Mac, and also on XNNPACK if XNNPACK_SOURCE_DIR is set.
# It needs Xcode, and the environment that `make test` leaves in .venv.
set -eu
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

# ONNX Runtime's NuGet package holds its static framework for iOS.
version=$(python -c 'from importlib.metadata import version; print(version("onnxruntime"))')
ort=build/ios-ort-$version
if [ ! -d "$ort/onnxruntime.xcframework" ]; then
  curl --fail --location --silent --show-error --create-dirs --output "$ort/package.zip" \
    "https://www.nuget.org/api/v2/package/Microsoft.ML.OnnxRuntime/$version"
  unzip -q -o -j "$ort/package.zip" runtimes/ios/native/onnxruntime.xcframework.zip -d "$ort"
  unzip -q -o "$ort/onnxruntime.xcframework.zip" -d "$ort"
fi

preset=ios-simulator-$(uname -m)
cmake --preset "$preset" \
  -DORT_LIBRARY="$PWD/$ort/onnxruntime.xcframework/ios-arm64_x86_64-simulator/onnxruntime.framework"
cmake --build "build/$preset" --target session_server

export SIMCTL_CHILD_ORT_DISABLE_TELEMETRY=1
device=$(xcrun simctl create onnxruntime-ep-coreml "iPhone 16")
trap 'xcrun simctl delete "$device"' EXIT
xcrun simctl bootstatus "$device" -b
for backend in CPU ${XNNPACK_SOURCE_DIR:+XNNPACK}; do
  pytest -q -p native.remote_runs --server-backend="$backend" \
    --server="xcrun simctl spawn $device '$PWD/build/$preset/session_server'" -m "kernels and not slow" tests/cpu
done
