name: XNNPACK source
description: Checks out XNNPACK, and sets XNNPACK_SOURCE_DIR for the later steps

runs:
  using: composite
  steps:
    - uses: actions/checkout@v5
      with:
        repository: google/XNNPACK
        ref: 75db3c093b6d74fe90b8df82670cd8a01102ba38
        path: build/XNNPACK
    - run: echo "XNNPACK_SOURCE_DIR=$PWD/build/XNNPACK" >> "$GITHUB_ENV"
      shell: bash
