// The input is a safetensors file. If it is accepted, each tensor's bytes lie inside it and fit its shape.

#include "formats/safetensors.h"
#include "fuzz.h"

namespace braise {
namespace {

void read_tensors(std::string_view file) {
  for (const StoredTensor& tensor : parse_safetensors(file, "file")) {
    require(tensor.bytes.begin() >= file.begin() && tensor.bytes.end() <= file.end());
    double elements = 1;
    for (const int64_t length : tensor.shape) {
      require(length >= 0);
      elements = length == 0 ? 0 : elements * static_cast<double>(length);
    }
    if (tensor.dtype == "F32") require(4 * elements == static_cast<double>(tensor.bytes.size()));
    if (tensor.dtype == "BF16") require(2 * elements == static_cast<double>(tensor.bytes.size()));
  }
}

}  // namespace
}  // namespace braise

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return braise::fuzz(data, size, braise::read_tensors);
}
