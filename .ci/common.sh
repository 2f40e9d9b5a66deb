# What .ci/run and .ci/full share. They source this file from the repository's root.
# shellcheck shell=bash

cache=${XDG_CACHE_HOME:-$HOME/.cache}
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$cache/rlhf-target}
# The Python environment with the linters and the packages that tests import. tests/common.rs looks for it here.
tools=$cache/rlhf-tools
# The logs of background jobs, and the record of which sources have passed the CUDA checks on this machine.
state=$cache/rlhf-ci
mkdir -p "$state/passed"

timings=()
current_stage=
stage_start=0

record_time() {
  local seconds=$1 name=$2
  timings+=("$(printf '%4d:%02d  %s' $((seconds / 60)) $((seconds % 60)) "$name")")
}

# Runs a command, and records how long it took. A failure ends the script.
# usage: stage NAME COMMAND...
stage() {
  current_stage=$1
  stage_start=$SECONDS
  printf '\n=== %s\n' "$current_stage"
  "${@:2}"
  record_time $((SECONDS - stage_start)) "$current_stage"
  current_stage=
}

print_timings() {
  if [[ $current_stage ]]; then record_time $((SECONDS - stage_start)) "$current_stage: FAILED"; fi
  record_time $SECONDS total
  printf '\n=== Minutes taken by %s\n' "$0"
  printf '%s\n' "${timings[@]}"
}

# An installation that was cut short would break the next run, so background jobs finish even after a failure.
trap 'print_timings; wait' EXIT

declare -A background_jobs

# usage: start_job NAME COMMAND...
start_job() {
  "${@:2}" >"$state/$1.log" 2>&1 &
  background_jobs[$1]=$!
}

# Waits for a background job, if it was started, and shows its output if it failed.
# usage: finish_job NAME
finish_job() {
  if [[ ${background_jobs[$1]:-} ]] && ! wait "${background_jobs[$1]}"; then
    cat "$state/$1.log" >&2
    return 1
  fi
}

apt_install() {
  if dpkg -s "$@" >/dev/null 2>&1; then return; fi
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

pip_install() {
  [[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
  "$tools/bin/pip" install -q "$@"
}

# Runs the ignored tests that match libtest's filters. `scripts/cuda check` runs those with `cuda` in their path.
# usage: ignored_tests LIBTEST_ARGUMENT...
ignored_tests() {
  cargo test --locked --release --tests --no-fail-fast -- --ignored --skip cuda "$@"
}

# Prints a hash of all that the CUDA checks depend on: the compilers, the variables that change the build or the tests,
# and every file but the documentation. The toolkit's version is pinned in one of those files.
cuda_inputs_hash() {
  {
    rustc -vV &&
      c++ --version &&
      echo "${RUSTFLAGS:-} ${RLHF_REFERENCE_DIR:-} ${RLHF_SWEEP_SEED:-}" &&
      git ls-files -z --cached --others --exclude-standard -- . ':!docs' ':!README.md' ':!CHANGELOG.md' ':!CONTRIBUTING.md' |
      LC_ALL=C sort -zu |
      tar -cf - --format=gnu --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=go= \
        --ignore-failed-read --no-recursion --null -T -
  } | sha256sum | cut -d' ' -f1
}

# usage: cuda_check_has_passed quick|slow
cuda_check_has_passed() {
  local hash
  hash=$(cuda_inputs_hash) && [[ -e $state/passed/cuda-$1-$hash ]]
}

# Runs one half of `scripts/cuda check`, unless the same inputs have already passed it on this machine.
# usage: cuda_check quick|slow
cuda_check() {
  local before after
  if cuda_check_has_passed "$1"; then
    echo "Skipped, since these sources have already passed it. To run it again, delete $state/passed."
    return
  fi
  before=$(cuda_inputs_hash) || before=
  scripts/cuda check "--$1"
  # A file that was edited during the check may not have been tested.
  if after=$(cuda_inputs_hash) && [[ $after == "$before" ]]; then touch "$state/passed/cuda-$1-$before"; fi
}
