#!/bin/sh
# Writes the tests' outcome, doctor and bench into one file: gpu-report.sh PYTHON JOBS FILE
# The time limits add up to less than ten minutes. It fails if any of the three does.
python=$1 jobs=$2 report=$3 status=0
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 COLUMNS=100

section() {
  title=$1 seconds=$2
  shift 2
  echo "Running $title" >&2
  printf '\n## %s\n\n```text\n' "$title"
  timeout --kill-after=5 "$seconds" "$python" -m "$@" 2>&1 </dev/null
  code=$?
  printf '```\n\nExit status %s.\n' "$code"
  [ "$code" = 0 ] || status=1
}

{
  printf '# GPU report\n\n%s, %s\n\n' "$(date -u +%F)" "$(uname -srm)"
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null || echo "No GPU."
  section tests 410 pytest -q -n "$jobs" --tb=short -p no:cacheprovider \
    --continue-on-collection-errors
  section doctor 60 gds_store.cli doctor .
  section bench 100 gds_store.cli bench .
} >"$report"
echo "Wrote $report"
exit "$status"
