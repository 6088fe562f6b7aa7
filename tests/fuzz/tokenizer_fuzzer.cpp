// The input is a tokenizer.json. If it loads, it encodes a sample and its own text.

#include <array>

#include "fuzz.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

void read_tokenizer(std::string_view file) {
  const Tokenizer tokenizer(parse_tokenizer_file(file));
  for (const std::string_view text : {std::string_view(" ab  <s>É\u0301 1²\n\n▁각 <0x41>🙂 "), file}) {
    std::array<size_t, 3> cuts = {0, character_length(text[0]), text.size()};
    for (const std::vector<int32_t>& ids :
         {tokenizer.encode(text), tokenizer.encode(MarkedText(text), cuts)}) {
      for (const int32_t id : ids) require(id >= 0 && id < tokenizer.id_limit());
      tokenizer.decode(ids, false);
    }
  }
}

}  // namespace
}  // namespace braise

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return braise::fuzz(data, size, braise::read_tokenizer);
}
