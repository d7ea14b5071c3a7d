name: One configuration

on:
  workflow_call:
    inputs:
      configuration:
        description: ios-simulator or wheels
        type: string
        required: true
      runner:
        type: string
        required: true
      xnnpack:
        description: Build XNNPACK from source for the iOS simulator, and run the tests on it too
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  ios-simulator:
    if: inputs.configuration == 'ios-simulator'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build the Python package, which holds the tests' expected values
        run: make .venv/.with-test
      - uses: ./.github/actions/xnnpack-source
        if: inputs.xnnpack
      - run: tools/test_ios_simulator.sh

  wheels:
    if: inputs.configuration == 'wheels'
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: pypa/cibuildwheel@v3.2.1
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ inputs.runner }}
          path: wheelhouse/*.whl
