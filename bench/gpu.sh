#!/usr/bin/env bash
# Everything that needs a Hopper GPU, in under nine minutes. Run it from the checkout: it needs no network, no TVM and
# no installation.
#
#   bench/gpu.sh DIR [STAGE...]     stages: tests sanitizer tune prefill decode training (all, by default),
#                                   and tvm and sonic (by default, where their folders are given)
#
# DIR gets summary.txt, tests.log, sanitizer.log, tune.log, schedules.tar, grid.log and grid.jsonl, as they grow.
# A stage that is named alone may take all the time. The environment may set:
#   TOY=1          rehearse at toy size, in simulation, with no GPU
#   PEERS=a,b      as for `moec bench`
#   BUNDLES=DIR    for tvm: what `python -m bench.backends build DIR` wrote; results go to tvm.log and tvm.jsonl
#   SONIC=DIR      for sonic: a folder of sonic-moe and its dependencies, unless they are installed
#   LIMIT=seconds  in place of 520
#   PYTHON=path
set -uo pipefail

declare -A share=([tests]=90 [sanitizer]=45 [tune]=150 [prefill]=70 [decode]=100 [training]=65 [tvm]=60 [sonic]=120)
order=(tests sanitizer tune prefill decode training tvm sonic)
[ $# -ge 1 ] || { echo "usage: bench/gpu.sh DIR [STAGE...]; the stages are ${order[*]}" >&2; exit 2; }
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit 2
shift
[ $# -ge 1 ] || set -- "${order[@]:0:${#order[@]}-2}" ${BUNDLES:+tvm} ${SONIC:+sonic}
for stage; do
  [[ " ${order[*]} " == *" $stage "* ]] || { echo "unknown stage '$stage'; the stages are ${order[*]}" >&2; exit 2; }
done

bundles=${BUNDLES:+$(realpath -m -- "$BUNDLES")} sonic=${SONIC:+$(realpath -m -- "$SONIC")}
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3} toy=${TOY:+--toy} limit=${LIMIT:-520} failed=0
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 MOEC_CACHE_DIR=${MOEC_CACHE_DIR:-$work/cache} MOEC_SCHEDULE_DIR=$work/schedules
mkdir "$MOEC_SCHEDULE_DIR"
[ ! -f "$out/schedules.tar" ] || tar -xf "$out/schedules.tar" -C "$MOEC_SCHEDULE_DIR"

say() { echo "[$SECONDS s] $*" | tee -a "$out/summary.txt"; }

# job NAME LOG SECONDS COMMAND...: in its own process, so that a fault or a hang costs nothing else.
job() {
  local name=$1 log=$out/$2 seconds=$3 status
  shift 3
  timeout -k 5 "$seconds" "$@" 2>&1 | sed -u "s/^/$name: /" >>"$log"
  status=${PIPESTATUS[0]}
  case $status in
    0) say "$name: passed" ;;
    124 | 137) say "$name: FAILED, stopped after $seconds s" ;;
    *) say "$name: FAILED with status $status; see $(basename "$log")" ;;
  esac
  return "$status"
}

wait_all() {
  local status=0 pid
  for pid in $(jobs -p); do wait "$pid" || status=1; done
  return $status
}

stage_tests() {
  local chosen=(-m gpu -n 4) kind
  [ -z "$toy" ] || chosen=(tests/runtime/test_real_sizes.py -m "not gpu")
  for kind in decode stream tile "not decode and not stream and not tile"; do
    job "tests ${kind/not */other}" tests.log "$1" "$python" -m pytest -q --tb=short -p no:cacheprovider "${chosen[@]}" -k "$kind" &
  done
  wait_all
}

stage_sanitizer() {
  local tool=(compute-sanitizer --tool memcheck --error-exitcode 1 --kernel-name kns=moec) family
  if [ -n "$toy" ] || ! command -v compute-sanitizer >/dev/null; then
    say "sanitizer: skipped, as compute-sanitizer or a GPU is missing"
    return
  fi
  # Without torch's pool, each tensor is an allocation whose edges the tool knows.
  export PYTORCH_NO_CUDA_MEMORY_CACHING=1
  for family in decode stream tile; do
    job "sanitizer $family" sanitizer.log "$1" "${tool[@]}" "$python" -m bench.small "$family" &
  done
  wait_all
  local status=$?
  unset PYTORCH_NO_CUDA_MEMORY_CACHING
  if grep -qs "Device not supported" "$out/sanitizer.log"; then
    say "sanitizer: skipped after all, as it does not support this device"
    return
  fi
  return $status
}

stage_tune() {
  job tune tune.log "$1" "$python" -m bench.tune --budget $(($1 * 9 / 10)) $toy
  local status=$?
  tar -cf "$out/schedules.tar" -C "$MOEC_SCHEDULE_DIR" --exclude .lock .
  return $status
}

grid() {
  job "$1" grid.log "$2" "$python" -m bench.grid run "$out/grid.jsonl" --group "$1" --budget $(($2 * 3 / 4)) \
    ${PEERS:+--peers "$PEERS"} $toy ${toy:+--routing uniform --tokens 2 --layers "${@:3}"}
}
stage_prefill() { grid prefill "$1" 2048x768x128x8; }
stage_decode() { grid decode "$1" 4096x192x128x8 gpt-oss-120b-mxfp4; }
stage_training() { grid training "$1" 1536x256x128x8; }

stage_tvm() {
  [ -d "$bundles" ] || { say "tvm: FAILED, as BUNDLES names no folder"; return 1; }
  job tvm tvm.log "$1" "$python" -m bench.backends run "$bundles" "$out/tvm.jsonl" --budget $(($1 * 4 / 5)) $toy
}

# Apart from the other peers, since its dependencies may shadow theirs and its first call takes a minute.
stage_sonic() {
  local -x PYTHONPATH=$sonic${sonic:+${PYTHONPATH:+:}}${PYTHONPATH:-}
  if ! "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('sonicmoe'))"; then
    say "sonic: FAILED, as sonic-moe is neither installed nor in SONIC"
    return 1
  fi
  job sonic grid.log "$1" "$python" -m bench.grid run "$out/grid.jsonl" --group prefill --budget $(($1 * 3 / 4)) \
    --peers sonicmoe --routing uniform $toy ${toy:+--tokens 2 --layers 2048x768x128x8}
}

[ -n "$toy" ] || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | tee -a "$out/summary.txt"
while [ $# -gt 0 ]; do
  # Each stage has its share of the time that is left.
  total=0
  for stage; do total=$((total + share[$stage])); done
  seconds=$(((limit - SECONDS) * share[$1] / total))
  if [ $seconds -lt 5 ]; then say "$1: FAILED, no time left"; failed=1; else "stage_$1" $seconds || failed=1; fi
  shift
done
exit $failed
