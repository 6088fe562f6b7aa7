#pragma once

#include <cstdio>
#include <string>

#include "base/json.h"

// What the engine tells whoever started it: one JSON object a line on stdout. docs/engine.md lists the kinds.
namespace braise {

// A reader that has gone away is no reason to lose a step, so a failed write is passed over.
inline void emit(const char* kind, const Json& fields) {
  Json event = {{"event", kind}};
  event.update(fields);
  std::puts(json_text(event).c_str());
  std::fflush(stdout);
}

inline void emit_message(const char* kind, const std::string& message) {
  emit(kind, {{"message", message}});
}

}  // namespace braise
