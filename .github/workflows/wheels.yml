# Builds wheels, so that users need no compiler. This workflow has never run.
name: wheels
on:
  workflow_dispatch:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  compiled:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run "cibuildwheel>=3,<4" --output-dir dist
        env:
          CIBW_BUILD: cp310-*  # the core uses the limited API, so one wheel serves every later Python
          # A build whose core fails to compile goes on without it.
          CIBW_TEST_COMMAND: python -c "import warmstart.memory._core"
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist

  # Windows and every other platform get the Python core.
  pure:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build
        env:
          WARMSTART_CORE: python
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-and-sdist
          path: dist
