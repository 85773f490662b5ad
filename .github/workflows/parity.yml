# Runs a sweep in shards, merges them and uploads the reports. Copy it, and change SWEEP.
name: parity

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  SWEEP: qwen2
  # torch's default build brings gigabytes of CUDA libraries that a hosted runner cannot use.
  UV_TORCH_BACKEND: cpu

jobs:
  shard:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        shard: [0, 1, 2, 3]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - name: Run this shard
        env:
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        # The merge writes the one summary.
        run: env -u GITHUB_STEP_SUMMARY .venv/bin/python -m matrix "+sweep=$SWEEP" "shards=$SHARDS" "shard=$SHARD" out=results
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: shard-${{ matrix.shard }}
          path: results

  merge:
    needs: shard
    if: ${{ !cancelled() }} # a shard that never came back shows as missing
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/install
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards
      - run: .venv/bin/python -m matrix.merge shards/* --out merged
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() }}
        with:
          name: parity
          path: merged
