name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Make room for two environments with PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
      - run: make test-slow
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/

  # What a fresh install gets today. It does not hold up a release, which the pinned versions decide.
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    continue-on-error: ${{ github.ref_type == 'tag' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for PyTorch's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make test-newest
