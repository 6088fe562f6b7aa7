#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace braise {

// Keys keep their order. Looking one up is a linear search, so a large map belongs in another container.
using Json = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 64;
inline constexpr size_t kMaxJsonFileBytes = size_t{64} << 20;

// Refuses broken JSON, or nesting past kMaxJsonDepth, naming `origin` and the place.
Json parse_json(std::string_view text, std::string_view origin);

// Reads UTF-8 or UTF-16, with or without a byte-order mark.
Json read_json(const std::filesystem::path& path);

// One line if `indent` is negative. Bytes that are not UTF-8 become U+FFFD.
std::string json_text(const Json& value, int indent = -1);

void write_json(const std::filesystem::path& path, const Json& value);

inline Json text_or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

}  // namespace braise
