#!/usr/bin/env bash
# Measures the model at a base commit and in this working tree, and fails on a regression.
# Usage, from the repository's root: check.sh BASE MODEL [options of `photofinish run`]
set -euo pipefail

base=$1
shift
out=$PWD/photofinish-results
old=$(mktemp -d)
trap 'git worktree remove --force "$old"' EXIT
git worktree add --quiet --detach "$old" "$base"

(cd "$old" && photofinish run "$@" --out "$out/old.json" --overwrite >/dev/null)
photofinish run "$@" --out "$out/new.json" --overwrite >/dev/null
photofinish report "$out/new.json" --out "$out/report.html"
# A shared runner drifts by more than most regressions, so the two are timed again in turns.
photofinish compare "$out/old.json" "$out/new.json" --rematch "${PAIRS:-8}" |
    tee -a "${GITHUB_STEP_SUMMARY:-/dev/null}"
