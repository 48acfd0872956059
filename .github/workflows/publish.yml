# Each package needs this workflow, in the environment `release`, as a trusted publisher on the package index.
name: Publish

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  checks:
    uses: ./.github/workflows/checks.yml

  publish:
    needs: checks
    runs-on: ubuntu-latest
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - name: Every package has the tag's version
        run: test -z "$(find dist -name '*.whl' ! -name "*-${GITHUB_REF_NAME#v}-*")"
      - uses: pypa/gh-action-pypi-publish@release/v1
