#pragma once

#include <memory>

#include "kernels/kernels.h"

namespace braise::cpu {

// The SIMD kernels. A build without Highway links kernels/no_simd.cpp, which gives the twins.
std::unique_ptr<Kernels> make_kernels();

}  // namespace braise::cpu
