#!/usr/bin/env bash
# Builds, checks and times fastsess on a GPU, offline. With no GPU, a small version of each stage runs on the CPU.
#
#     bash bench/gpu.sh [STAGE...]      in the order given (default: check ops tiles sanitize models)
#
#     check     the op tests on the GPU backends, and a table of the failures by test and cause
#     search    the same for random shapes, each of which is compiled; not run by default
#     ops       the seven main ops against eager PyTorch and torch.compile, in float32 and bfloat16
#     tiles     tile, warp and pipeline variants of the main kernels
#     sanitize  compute-sanitizer's memcheck and racecheck on one call of every op
#     models    a training step of every model
#
# PYTHON          an interpreter that already has the dependencies (default python3)
# DATA            the absolute path of a split directory with items.csv, for `models` (default: generated data)
# OUT             receives one log per stage
# SITE_DIRECTORY  where fastsess is installed; if it holds an installation already, that is reused
# TEST_FILTER     a pytest -k expression that narrows `check`
# TIMEOUT_SCALE   an integer that multiplies every timeout (default 1)
set -uo pipefail
cd "$(dirname "$0")/.." || exit

PYTHON=${PYTHON:-python3}
OUT=${OUT:-$(mktemp -d)}
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
site=${SITE_DIRECTORY:-$temporary_directory/site}
core_count=$(env -u OMP_NUM_THREADS nproc)
worker_count=$((core_count > 16 ? 16 : core_count))
mkdir -p "$OUT"
OUT=$(realpath "$OUT")
pytest=("$PYTHON" -m pytest -q -p no:cacheprovider)

# Python and pytest import from the current directory first. The checkout's fastsess/ has neither the compiled modules
# nor kernels/, so the stages run in the installation, beside a copy of the tests and benchmarks.
install_package() {
  [[ -d $site/fastsess ]] ||
    "$PYTHON" -m pip install . --no-build-isolation --no-deps --no-index --ignore-requires-python --target "$site" ||
    return
  cp -r tests bench pyproject.toml "$site" && cd "$site" || return
}

# SIGINT lets pytest report the tests that have finished. `timeout` signals its child and then the process group, and a
# second signal would interrupt that report, so the child is a shell.
run_with_timeout() {
  timeout --signal=INT --kill-after=8 $(($1 * ${TIMEOUT_SCALE:-1})) bash -c '"$@"; exit $?' - "${@:2}"
}

run_tests() {
  OMP_NUM_THREADS=1 run_with_timeout "$1" "${pytest[@]}" "${@:2}" -n "$worker_count" --dist worksteal --tb=no -rN \
    -k "($backends)${TEST_FILTER:+ and ($TEST_FILTER)}" -p bench.failure_table
}

run_check() { run_tests 95 tests/ops --ignore tests/ops/test_properties.py; }

run_search() { run_tests 180 tests/ops/test_properties.py; }

run_ops() { OMP_NUM_THREADS=1 run_with_timeout 75 "$PYTHON" -m bench.gpu_ops; }

run_tiles() { OMP_NUM_THREADS=1 run_with_timeout 55 "$PYTHON" -m bench.gpu_tiles; }

# The caching allocator would hide an access past the end of a tensor. The filters leave out PyTorch's own kernels.
run_sanitizer() {
  OMP_NUM_THREADS=1 PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_with_timeout 80 \
    compute-sanitizer --tool "$1" --target-processes all --error-exitcode 1 --print-limit 4 --show-backtrace no \
    --report-api-errors no --kernel-name 'regex=^_[a-z]' --kernel-name kns=fastsess \
    "${pytest[@]}" tests/ops/test_calling.py -k "typical and (triton-gpu or cuda-gpu) and not gpu-float16" \
    -n $(((worker_count + 1) / 2)) --tb=line >"$temporary_directory/$1.log" 2>&1
}

run_sanitize() {
  if [[ $device != cuda ]] || ! command -v compute-sanitizer; then
    echo "skipped: this stage needs a GPU and compute-sanitizer"
    return
  fi
  local status=0
  run_sanitizer memcheck &
  run_sanitizer racecheck || status=$?
  wait $! || status=$?
  tail -n 60 "$temporary_directory"/{memcheck,racecheck}.log
  return $status
}

run_models() { OMP_NUM_THREADS=1 run_with_timeout 150 "$PYTHON" -m bench.gpu_steps ${DATA:+--data "$DATA"}; }

stages=("$@")
(($#)) || stages=(check ops tiles sanitize models)
for stage in "${stages[@]}"; do
  [[ $stage =~ ^(check|search|ops|tiles|sanitize|models)$ ]] || { echo "unknown stage: $stage" >&2 && exit 2; }
done

if ! install_package >"$temporary_directory/build.log" 2>&1; then
  tail -n 60 "$temporary_directory/build.log"
  exit 1
fi
summary=("build passed in $SECONDS s")
if nvidia-smi -L 2>/dev/null; then device=cuda backends=-gpu-; else device=cpu backends=triton-float; fi

exit_status=0
for stage in "${stages[@]}"; do
  start_time=$SECONDS
  "run_$stage" >"$OUT/$stage.log" 2>&1
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="timed out" exit_status=1 ;;
    *) outcome=failed exit_status=1 ;;
  esac
  tail -n 40 "$OUT/$stage.log" | cut -c -160
  summary+=("$stage $outcome in $((SECONDS - start_time)) s")
done
printf '%s\n' "" "${summary[@]}" "logs: $OUT"
exit $exit_status
