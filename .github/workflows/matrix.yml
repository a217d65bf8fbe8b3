# Runs the matrix on self-hosted GPU runners, and gives one verdict. Make "verdict" the required check.
name: matrix

# The jobs skip a pull request from a fork, but a fork can edit this file. To enforce it, go to Settings, Actions,
# General, and choose "Require approval for all external contributors".
on:
  pull_request: # the reduced grid, which has every pair of axis values
  push:
    branches: [main, master] # the reduced grid
  schedule:
    - cron: "17 3 * * *" # the full grid; it also upgrades the lock, and bisects what that broke
  workflow_dispatch:
    inputs:
      cells:
        description: Tables, ids or globs; the default tables if empty
        type: string
      cover:
        description: The full grid, or the reduced one
        type: choice
        options: [all, pairs]
      commit:
        description: The full hash of a commit to test in place of the branch, such as a fork's that you have read
        type: string
      upgrade:
        description: Move to the newest releases, as the nightly run does
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ inputs.commit || github.ref }}
  cancel-in-progress: true

env:
  MATRIX_FILE: matrix.toml
  DLC_MATRIX: .
  COVER: ${{ inputs.cover || (github.event_name == 'schedule' && 'all' || 'pairs') }}
  UPGRADE: ${{ github.event_name == 'schedule' || inputs.upgrade == true }}

jobs:
  plan:
    name: plan
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      count: ${{ steps.plan.outputs.count }}
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      - id: plan
        uses: ./ # zizmor: ignore[self-repository] actionlint refuses the newer $/
        with:
          step: plan
          cells: ${{ inputs.cells }}
          cover: ${{ env.COVER }}
          upgrade: ${{ env.UPGRADE }}
          file: ${{ env.MATRIX_FILE }}
          package: ${{ env.DLC_MATRIX }}

  run:
    name: ${{ matrix.name }}
    needs: plan
    if: needs.plan.outputs.count != '0'
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: ${{ matrix.runs-on }}
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint refuses the newer $/
        with:
          step: run
          name: ${{ matrix.name }}
          cells: ${{ join(matrix.cells, ' ') }}
          upgrade: ${{ env.UPGRADE }}
          file: ${{ env.MATRIX_FILE }}
          package: ${{ env.DLC_MATRIX }}

  verdict:
    # Other runs test other code, cells or releases, and must not answer for the pull request.
    name: ${{ github.event_name == 'pull_request' && 'verdict' || format('verdict ({0})', github.event_name) }}
    needs: [plan, run]
    # Also after a failure or a cancel: GitHub counts a required check that is skipped as passed.
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - if: needs.plan.result == 'skipped'
        run: |
          echo "::error::a pull request from a fork is not tested; review it, then push its commit to a branch here"
          exit 1
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.commit }}
          persist-credentials: false
      - uses: ./ # zizmor: ignore[self-repository] actionlint refuses the newer $/
        with:
          step: report
          file: ${{ env.MATRIX_FILE }}
          package: ${{ env.DLC_MATRIX }}
