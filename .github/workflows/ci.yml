name: CI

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
  check:
    runs-on: ubuntu-24.04
    container: debian:12 # whose own Python is the oldest that torchgd supports
    timeout-minutes: 60
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates gcc git make procps python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: .ci/run
