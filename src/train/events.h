#pragma once

#include <cstdio>
#include <string>

#include "base/json.h"

// What the engine tells whoever started it: one JSON object a line on stdout. docs/engine.md lists the kinds.
namespace braise {

// Set on every rank but the first, which speaks for them all. Errors still get through.
inline bool events_muted = false;

// A reader that has gone away is no reason to lose a step, so a failed write is passed over.
inline void emit(std::string_view kind, const Json& fields) {
  if (events_muted && kind != "error") return;
  Json event = {{"event", kind}};
  event.update(fields);
  std::puts(json_text(event).c_str());
  std::fflush(stdout);
}

inline void emit_message(const char* kind, const std::string& message) {
  emit(kind, {{"message", message}});
}

}  // namespace braise
