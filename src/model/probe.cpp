#include <ATen/ATen.h>

#include "formats/checkpoint.h"
#include "kernels/device.h"
#include "kernels/kernels.h"
at::Tensor f() {
  return at::ones({2});
}
