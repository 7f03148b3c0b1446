# Copy this file to .github/workflows/ and check.sh to ci/, and add photofinish to requirements.txt.
name: benchmark
on: pull_request
permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install -r requirements.txt
      - run: >-
          bash ci/check.sh "$BASE" models.py:build --data "$PWD/validation"
          --backends onnx-int8 --batch-sizes 1,16
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: photofinish-results
          path: photofinish-results
