name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:
    inputs:
      runner:
        description: Label of the Apple-silicon runner (default is MACOS_RUNNER, else macos-15)
        type: string
      newest:
        description: Use the newest gem in place of the pinned one
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15]
        python: ["3.10", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - name: Install MPI and OpenBLAS
        if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y openmpi-bin libopenblas0-pthread
      - name: Check the library on Metal
        if: runner.os == 'macOS'
        shell: bash
        run: |
          python -m pip install .
          mlx-nn-utils check | tee -a "$GITHUB_STEP_SUMMARY"
      # The weekly run adds the long sweeps, and compiles real CPU kernels in every test.
      - run: bin/test ${{ github.event_name == 'schedule' && '--exhaustive' || '' }}
        if: ${{ !cancelled() }}

  parity:
    name: Parity with the live gem
    runs-on: ${{ inputs.runner || vars.MACOS_RUNNER || 'macos-15' }}
    timeout-minutes: 120
    env:
      # pip always takes the newest MLX, so the weekly run has the newest of both.
      NEWEST: ${{ github.event_name == 'schedule' || inputs.newest }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - name: Lift the gem's pin
        if: env.NEWEST == 'true'
        run: echo "MLX_GEM_VERSION=>= 0" >> "$GITHUB_ENV"
      - name: Check the tools that installing the gem needs
        id: tools
        run: |
          test "$(uname -m)" = arm64 || { echo "::error::Choose an Apple-silicon runner"; exit 1; }
          command -v cmake || brew install cmake
          xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
          echo "xcode=$(xcodebuild -version | awk 'END { print $NF }')" >> "$GITHUB_OUTPUT"
      - name: Install the gem, or restore it from the cache
        id: gem
        uses: ruby/setup-ruby@v1
        with:
          ruby-version: "3.3"
          bundler-cache: true
          cache-version: ${{ steps.tools.outputs.xcode }}
      - name: Parity on Metal
        run: bundle exec rake parity:live
        env:
          ARGS: --device gpu --markdown reports/metal.md --junit reports/metal.xml
      # Only now, so that an MPI that does not start cannot cost the report on Metal.
      - name: Install Open MPI
        if: ${{ !cancelled() && steps.gem.outcome == 'success' }}
        run: command -v mpirun || brew install open-mpi
      - name: Parity on the CPU
        if: ${{ !cancelled() && steps.gem.outcome == 'success' }}
        run: bundle exec rake parity:live
        env:
          ARGS: --device cpu --markdown reports/cpu.md --junit reports/cpu.xml
      - name: Random cases on the CPU
        if: ${{ !cancelled() && steps.gem.outcome == 'success' }}
        run: bundle exec rake "parity:fuzz[500,$GITHUB_RUN_NUMBER]"
        env:
          ARGS: --markdown reports/fuzz.md
      - name: Write the job summary
        if: ${{ !cancelled() }}
        run: |
          for run in metal cpu fuzz; do
            printf '\n## %s\n\n' "$run"
            cat "reports/$run.md" || echo "This comparison could not run. See the log."
          done >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: parity
          path: |
            reports/
            parity-failures/
