# shellcheck shell=bash
# Sourced by scripts/gpu-check: builds the engine against a PyTorch wheel and packs it for a host with no network.

# Links just the small libraries into a prefix of their own. The environment's include folder also holds its own
# LibTorch, whose headers must not meet the wheel's libraries.
stage_small_libraries() {
  local prefix=$1 path
  rm -rf "$prefix"
  mkdir -p "$prefix"
  (
    cd "$BRAISE_ENV" || exit
    for path in include/{fmt,nlohmann,gtest,gmock,hwy,xxhash.h} lib/lib{fmt,xxhash,gtest,gmock,hwy}*.so* \
      lib/cmake/{fmt,GTest,hwy} share/cmake/nlohmann_json; do
      mkdir -p "$prefix/$(dirname "$path")"
      cp -rs "$BRAISE_ENV/$path" "$prefix/$path"
    done
  )
}

# pack_bundle FOLDER PYTHON: FOLDER gets the repository's layout, with only what gpu-check needs.
pack_bundle() {
  local bundle=$1 python=$2
  local build=$BRAISE_ROOT/build/wheel programs=(braise-engine test_kernels) torch program library
  braise_need_product
  command -v nvcc >/dev/null || braise_die "packing needs nvcc on PATH, of the CUDA version of the PyTorch wheel"
  torch=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
  [[ -f $torch/lib/libtorch_cuda.so ]] || braise_die "$python has no CUDA wheel of PyTorch; set PYTHON to one that has"
  export PATH=$BRAISE_ENV/bin:$PATH CCACHE_DIR=$BRAISE_CACHE/ccache

  if [[ $(cat "$build/wheel-path" 2>/dev/null) != "$torch" ]]; then
    rm -rf "$build"
    stage_small_libraries "$build/prefix"
    # Without run-time paths, the programs use whichever PyTorch the host has. The wheel's own NVIDIA libraries
    # are found there too, so the linker need not see them. The host may lack this machine's image libraries.
    cmake --log-level=ERROR -DTORCH_CUDA_ARCH_LIST=9.0 -S "$BRAISE_ROOT" -B "$build" -G Ninja -DBRAISE_ENGINE_ONLY=ON \
      -DCMAKE_PREFIX_PATH="$build/prefix;$torch" -DCMAKE_IGNORE_PREFIX_PATH="$BRAISE_ENV" \
      -DCMAKE_CXX_COMPILER="$BRAISE_ENV/bin/x86_64-conda-linux-gnu-g++" \
      -DCMAKE_DISABLE_FIND_PACKAGE_JPEG=ON -DCMAKE_DISABLE_FIND_PACKAGE_PNG=ON \
      -DCMAKE_SKIP_RPATH=ON -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined,--enable-new-dtags
    echo "$torch" >"$build/wheel-path"
  fi
  ninja -C "$build" -j "$(braise_jobs)" "${programs[@]}"

  mkdir -p "$bundle"/{build/bin,build/lib,scripts/gpu_check,tests/support}
  for program in "${programs[@]}"; do
    strip -o "$bundle/build/bin/$program" "$build/bin/$program"
  done
  for library in $(objdump -p "$bundle"/build/bin/* | awk '$1 == "NEEDED" { print $2 }' | sort -u); do
    [[ -e $build/prefix/lib/$library || $library == libstdc++* || $library == libgcc_s* ]] || continue
    strip -o "$bundle/build/lib/$library" "$BRAISE_ENV/lib/$library"
  done
  install "$BRAISE_ROOT"/scripts/gpu-check "$bundle/scripts"
  cp "$BRAISE_ROOT"/scripts/gpu_check/*.py "$bundle/scripts/gpu_check"
  cp "$BRAISE_ROOT"/tests/support/*.py "$bundle/tests/support"
  git -C "$BRAISE_ROOT" describe --always --dirty >"$bundle/commit" 2>/dev/null || echo unknown >"$bundle/commit"
  echo "Packed $(du -sh "$bundle" | cut -f1). Copy $bundle to the GPU host and run scripts/gpu-check in it."
}
