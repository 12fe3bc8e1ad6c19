name: kernelfuzz

on: pull_request

permissions:
  contents: read

env:
  # Set this repository variable to what pip installs kernelfuzz from, such as git+URL@COMMIT.
  KERNELFUZZ: ${{ vars.KERNELFUZZ }}

jobs:
  gate:
    strategy:
      fail-fast: false
      matrix:
        # One line for each kind of runner that you own. With cuda, a missing GPU fails the job.
        include:
          - { runner: ubuntu-latest, device: cpu }
          # - { runner: h100, device: cuda }
          # - { runner: mi300x, device: cuda }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the gate refuses a shallow clone
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "${KERNELFUZZ:?set the repository variable KERNELFUZZ}"
      - name: Replay and fuzz what the change touches
        env:
          BASE: origin/${{ github.base_ref }}
          DEVICE: ${{ matrix.device }}
          OUT: gate/${{ matrix.runner }}
        run: >
          kernelfuzz gate --base "$BASE" --device "$DEVICE"
          --json "$OUT.json" --junit "$OUT.xml" --markdown "$OUT.md"
      - if: ${{ !cancelled() }}
        run: cat gate/*.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: gate-${{ matrix.runner }}
          path: |
            gate
            corpora

  page:
    needs: gate
    if: ${{ failure() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install "$KERNELFUZZ"
      - uses: actions/download-artifact@v8
        with:
          pattern: gate-*
          merge-multiple: true
      - run: kernelfuzz report gate/*.json --html report.html
      - uses: actions/upload-artifact@v7
        with:
          name: report
          path: report.html
