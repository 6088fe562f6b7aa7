# shellcheck shell=bash
# Sourced after setup.sh: installs and builds what the tests need, with the real servers that they start.

BRAISE_SERVERS=$BRAISE_CACHE/envs/servers

# Debian's packages, each after a program that it brings.
BRAISE_SERVER_PACKAGES=(slurmctld:slurm-wlm munged:munge mpirun:openmpi-bin ip:iproute2 openssl:openssl strace:strace zsh:zsh)

braise_install_with_apt() {
  local policy=/usr/sbin/policy-rc.d log=$BRAISE_CACHE/envs/apt.log
  braise_say "Installing $* with apt, for the launch tests..."
  # The tests start their own daemons, so the packages must start none. A policy that is there already stays.
  if [[ ! -e $policy ]]; then
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod +x "$policy"
  fi
  export DEBIAN_FRONTEND=noninteractive
  # One source that is out of reach fails the update, and a new machine may be running apt by itself.
  apt-get update >"$log" 2>&1 || true
  apt-get -o DPkg::Lock::Timeout=300 install --yes --no-install-recommends "$@" >>"$log" 2>&1 && return
  tail -n 10 "$log"
  braise_say "warning: apt could not install them; all of its output is in $log"
}

# Without root, the tests that need Debian's packages are reported as skipped.
braise_need_servers() {
  local entry missing=()
  braise_need_environment "$BRAISE_SERVERS" "$BRAISE_ROOT/tests/servers.yml" "the servers that tests run against"
  for entry in "${BRAISE_SERVER_PACKAGES[@]}"; do
    PATH=$PATH:/usr/sbin:/sbin command -v "${entry%:*}" >/dev/null || missing+=("${entry#*:}")
  done
  if ((${#missing[@]} > 0 && EUID == 0)) && command -v apt-get >/dev/null; then
    braise_locked "$BRAISE_CACHE/envs/.lock" braise_install_with_apt "${missing[@]}"
  fi
}

# Installing mostly waits for the network, and the build needs none of the tools or servers.
braise_prepare_tests() {
  local installing status=0
  braise_need_product
  (
    trap - INT QUIT # Or Ctrl-C would not reach a job in the background.
    braise_need_tools
    braise_need_servers
  ) &
  installing=$!
  braise_build all unit-tests cuda-sources || status=$?
  wait "$installing"
  return "$status"
}
