# shellcheck shell=bash
# Sourced by the entry points: finds the environments and builds.

BRAISE_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BRAISE_CACHE=${BRAISE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/braise}
BRAISE_ENV=$BRAISE_CACHE/envs/product
BRAISE_TOOLS=$BRAISE_CACHE/envs/tools

braise_build() {
  (
    export PATH=$BRAISE_ENV/bin:$PATH CCACHE_DIR=$BRAISE_CACHE/ccache
    if [[ ! -f $BRAISE_ROOT/build/build.ninja ]]; then
      cmake -S "$BRAISE_ROOT" -B "$BRAISE_ROOT/build" -G Ninja -DCMAKE_PREFIX_PATH="$BRAISE_ENV" \
        -DCMAKE_CXX_COMPILER="$BRAISE_ENV/bin/x86_64-conda-linux-gnu-g++"
    fi
    ninja -C "$BRAISE_ROOT/build" -j "${BRAISE_JOBS:-$(nproc)}" "$@"
  )
}
