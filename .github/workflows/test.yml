name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test quick

  all:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # The checks install Debian 12's packages. They make network namespaces, which needs privileges,
    # and some wait for an orphan to be reaped, which needs an init process.
    container:
      image: rust:1.95-bookworm
      options: --privileged --init
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install what the checks take for granted
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          apt-get update && apt-get install -y python3-pip
      - run: scripts/test
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: logs
          path: target/checks
