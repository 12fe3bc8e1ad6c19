name: gate

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # the gate refuses a shallow clone
      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"
      - run: pip install tox
      - name: Replay and fuzz what the change touches
        env:
          BASE: origin/${{ github.base_ref }}
        run: >
          tox -e gate -- --base "$BASE" --junit build/gate.xml --markdown build/gate.md
          --html build/gate.html
      - if: ${{ !cancelled() }}
        run: cat build/gate.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: gate
          path: |
            build/gate.*
            corpora
