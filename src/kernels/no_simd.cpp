#include "kernels/cpu/cpu.h"

namespace braise::cpu {

std::unique_ptr<Kernels> make_kernels() {
  return std::make_unique<Kernels>();
}

}  // namespace braise::cpu
