#include "base/json.h"

#include "base/error.h"
#include "base/files.h"
#include "base/strings.h"

namespace braise {
namespace {

// The parser is iterative, but copying and printing a value are not.
void check_depth(std::string_view text, std::string_view origin) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (in_string) {
      if (letter == '\\') ++at;
      in_string = letter != '"';
    } else if (letter == '"') {
      in_string = true;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
      refuse("{}: JSON is nested deeper than the limit of {} levels", origin, kMaxJsonDepth);
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  check_depth(text, origin);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.parse_error.101] parse error at ..."
    refuse("{}: not valid JSON: {}", origin, message.substr(message.find("] ") + 2, 300));
  }
}

Json read_json(const fs::path& path) {
  return parse_json(decode_text(read_file(path, kMaxJsonFileBytes), path.string()), path.string());
}

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

void write_json(const fs::path& path, const Json& value) {
  write_file(path, json_text(value, 2) + "\n");
}

}  // namespace braise
