#!/usr/bin/env bash
# Everything that needs a Hopper GPU, most important first. Run it from the checkout: it needs no network, no TVM and
# no installation.
#
#   bench/gpu.sh DIR [STAGE...]
#
# The first two stages give a verdict on each family, format and back end, and the headline timings. A stage has the
# seconds below, or more where there are some to spare; those that LIMIT leaves out are named, for another run.
# The status is 0 if all passed, 1 if anything failed, and otherwise 3 if stages were left out.
# DIR gets summary.txt, tests.log, tune.log, schedules.tar, grid.log, grid.jsonl and tvm.jsonl, as they grow.
# The environment may set:
#   LIMIT=seconds  in place of 560
#   WORK=DIR       keeps built kernels and tuned schedules for the next run
#   BUNDLES=DIR    what `python -m bench.backends build DIR` wrote: TVM's kernels, for verdict and tvm
#   SONIC=DIR      for sonic: a folder of sonic-moe and its dependencies, unless they are installed
#   GRANITE=DIR    Granite 3.1 1B, unless the Hugging Face cache has it
#   PEERS=a,b      as for `moec bench`
#   TESTS=words    pytest's arguments for the tests stage, in place of `-m gpu`
#   TOY=1          rehearse at toy size, in simulation, with no GPU
#   PYTHON=path
set -uo pipefail

declare -A needs=([verdict]=60 [headline]=60 [tests]=200 [generate]=40 [sanitizer]=60 [tune]=400 [prefill]=90
  [decode]=200 [training]=90 [tvm]=90 [sonic]=150)
order=(verdict headline tests generate sanitizer tune prefill decode training tvm sonic)
[ $# -ge 1 ] || { echo "usage: bench/gpu.sh DIR [STAGE...]; the stages are ${order[*]}" >&2; exit 2; }
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit 2
shift
[ $# -ge 1 ] || set -- "${order[@]:0:${#order[@]}-2}" ${BUNDLES:+tvm} ${SONIC:+sonic}
for stage; do
  [[ " ${order[*]} " == *" $stage "* ]] || { echo "unknown stage '$stage'; the stages are ${order[*]}" >&2; exit 2; }
done

for folder in WORK BUNDLES SONIC GRANITE; do
  [ -z "${!folder:-}" ] || export "$folder=$(realpath -m -- "${!folder}")"
done
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3} toy=${TOY:+--toy} limit=${LIMIT:-560} work=${WORK:-$(mktemp -d)} failed=0
[ -n "${WORK:-}" ] || trap 'rm -rf "$work"' EXIT
export PYTHONUNBUFFERED=1 MOEC_CACHE_DIR=${MOEC_CACHE_DIR:-$work/cache} MOEC_SCHEDULE_DIR=$work/schedules
export HF_HUB_OFFLINE=1 FLASHINFER_NO_DOWNLOAD=1 VLLM_NO_USAGE_STATS=1
mkdir -p "$MOEC_SCHEDULE_DIR" || exit 2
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

# quote NAME LOG PATTERN: copies what the pattern's group matches, in a job's lines, to the summary.
quote() { sed -nE "s/^$1: $3/  \1/p" "$out/$2" | tee -a "$out/summary.txt"; }

# tests NAME SECONDS OUTCOMES ARGUMENT...: the summary names each test that has one of these outcomes.
tests() {
  OMP_NUM_THREADS=1 job "$1" tests.log "$2" "$python" -m pytest -v -rs --tb=short -p no:cacheprovider \
    -p tests.support.isolation --continue-on-collection-errors \
    -n "$(nproc)" --dist load --maxschedchunk 1 --max-worker-restart 1000 "${@:4}"
  local status=$?
  quote "$1" tests.log "\[gw[0-9]+\] +(\[ *[0-9]+%\] ($3) .*)"
  quote "$1" tests.log "=+ (.* in [0-9.]+s.*) =+"
  return $status
}

stage_verdict() {
  local other=simulated
  [ -z "$toy" ] || other=gpu
  tests verdict "$1" '[A-Z]+' tests/runtime/test_verdict.py -k "not $other"
}

stage_tests() {
  local chosen=(-m gpu --ignore tests/runtime/test_verdict.py)
  [ -z "$toy" ] || chosen=(tests/runtime/test_real_sizes.py -k "decode and not gpu")
  [ -z "${TESTS:-}" ] || read -ra chosen <<<"$TESTS"
  tests tests "$1" 'FAILED|ERROR' "${chosen[@]}"
}

stage_generate() {
  local model=${GRANITE:-ibm-granite/granite-3.1-1b-a400m-instruct}
  if [ -n "$toy" ] || ! "$python" -c "import sys; from transformers.utils import cached_file
cached_file(sys.argv[1], 'tokenizer.json')" "$model" 2>/dev/null; then
    say "generate: skipped, as Granite 3.1 1B or a GPU is missing"
    return
  fi
  job generate tests.log "$1" "$python" -m bench.generate --name "$model" --device cuda --rounds 2 --against grouped_mm
  local status=$?
  quote generate tests.log '((Text|\|).*)'
  return $status
}

stage_sanitizer() {
  local tool=(compute-sanitizer --tool memcheck --error-exitcode 1 --kernel-name kns=moec) family pid status=0
  if [ -n "$toy" ] || ! command -v compute-sanitizer >/dev/null; then
    say "sanitizer: skipped, as compute-sanitizer or a GPU is missing"
    return
  fi
  # Without torch's pool, each tensor is an allocation whose edges the tool knows.
  local -x PYTORCH_NO_CUDA_MEMORY_CACHING=1
  for family in decode stream tile; do
    job "sanitizer $family" tests.log "$1" "${tool[@]}" "$python" -m bench.small "$family" &
  done
  for pid in $(jobs -p); do wait "$pid" || status=1; done
  if grep -qs "^sanitizer.*Device not supported" "$out/tests.log"; then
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

# grid NAME SECONDS TOY_LAYERS ARGUMENT...
grid() {
  job "$1" grid.log "$2" "$python" -m bench.grid run "$out/grid.jsonl" --budget $(($2 * 5 / 6)) \
    ${PEERS:+--peers "$PEERS"} $toy ${toy:+--routing uniform --tokens 2 --layers $3} "${@:4}"
}
stage_headline() {
  grid headline "$1" 4096x192x128x8 --headline
  local status=$?
  quote headline grid.log ' *([0-9]+ s  .*)'
  return $status
}
stage_prefill() { grid prefill "$1" 2048x768x128x8 --group prefill; }
stage_decode() { grid decode "$1" gpt-oss-120b-mxfp4 --group decode; }
stage_training() { grid training "$1" 1536x256x128x8 --group training; }

stage_tvm() {
  [ -d "${BUNDLES:-}" ] || { say "tvm: FAILED, as BUNDLES names no folder"; return 1; }
  job tvm grid.log "$1" "$python" -m bench.backends run "$BUNDLES" "$out/tvm.jsonl" --budget $(($1 * 4 / 5)) $toy
}

# Apart from the other peers, since its dependencies may shadow theirs and its first call takes a minute.
stage_sonic() {
  local -x PYTHONPATH=${SONIC:-}${SONIC:+${PYTHONPATH:+:}}${PYTHONPATH:-}
  if ! "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('sonicmoe'))"; then
    say "sonic: FAILED, as sonic-moe is neither installed nor in SONIC"
    return 1
  fi
  PEERS=sonicmoe grid sonic "$1" 1536x256x128x8 --group training prefill --routing uniform
}

[ -n "$toy" ] || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | tee -a "$out/summary.txt"
while [ $# -gt 0 ]; do
  left=$((limit - SECONDS)) total=0
  for stage; do total=$((total + needs[$stage])); done
  # With under half its seconds, a stage would do little but start.
  if [ $left -lt $((needs[$1] / 2)) ] && [ -n "${begun:-}" ]; then
    say "left for another run: $*"
    exit $((failed ? 1 : 3))
  fi
  seconds=$((left > total ? left * needs[$1] / total : left < needs[$1] ? left : needs[$1]))
  "stage_$1" $seconds || failed=1
  begun=1
  shift
done
exit $failed
