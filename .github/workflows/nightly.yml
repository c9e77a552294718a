name: Nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-all:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # A test runs the first release.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The environments and the real models need more than the runner's free disk.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/sparkhf
            ~/.cache/huggingface
          key: nightly-${{ hashFiles('constraints.txt') }}
      - run: make --keep-going test-all
