#!/bin/sh
# Assembles dist/onnxruntime_ep_coreml.xcframework: the static library for iOS devices and both simulators.
# It needs Xcode and `make headers`. With XNNPACK_SOURCE_DIR set, XNNPACK is linked in.
set -eu
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

if ! command -v xcodebuild >/dev/null; then
  echo "An XCFramework needs a Mac with Xcode." >&2
  exit 1
fi

for preset in ios-device ios-simulator-arm64 ios-simulator-x86_64; do
  cmake --preset $preset
  cmake --build build/$preset --target onnxruntime_ep_coreml_static
done

archive=libonnxruntime_ep_coreml.a
framework=dist/onnxruntime_ep_coreml.xcframework
mkdir -p build/ios-simulator dist
lipo -create build/ios-simulator-arm64/$archive build/ios-simulator-x86_64/$archive \
  -output build/ios-simulator/$archive
rm -rf $framework
xcodebuild -create-xcframework -output $framework \
  -library build/ios-device/$archive -headers include \
  -library build/ios-simulator/$archive -headers include
cp LICENSE NOTICE $framework
