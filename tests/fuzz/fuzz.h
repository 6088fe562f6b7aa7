#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/error.h"

namespace braise {

// Any input must be either read or refused. Another exception, or a broken promise, ends the program.
inline int fuzz(const uint8_t* data, size_t size, void (*read)(std::string_view)) {
  try {
    read({reinterpret_cast<const char*>(data), size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

inline void require(bool promise) {
  if (!promise) std::abort();
}

}  // namespace braise
