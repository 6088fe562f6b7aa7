#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace braise {

// A small text file as people save it (UTF-8 or UTF-16, with or without a byte-order mark, CRLF), as UTF-8
// with LF line ends. Refuses anything else, naming `origin` and the line.
std::string decode_text(std::string_view bytes, std::string_view origin);

// The offset of the first byte that is not part of a valid UTF-8 character, or npos.
size_t find_invalid_utf8(std::string_view text);

void append_utf8(std::string& text, char32_t code_point);

// The candidate that `word` is most likely a misspelling of, or "" if none is close.
std::string nearest_word(std::string_view word, const std::vector<std::string>& candidates);

// "1.50 GB".
std::string format_bytes(int64_t bytes);

}  // namespace braise
