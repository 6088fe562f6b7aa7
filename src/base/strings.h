#pragma once

#include <cstdint>
#include <initializer_list>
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

// Empty parts are kept, but an empty text has none.
std::vector<std::string> split(std::string_view text, char separator);

// Only ASCII letters change.
std::string lower_case(std::string_view text);

// Without spaces, tabs and line ends at either end.
std::string trimmed(std::string_view text);

bool is_among(std::string_view word, std::initializer_list<std::string_view> words);

// The candidate that `word` is most likely a misspelling of, or "" if none is close.
std::string nearest_word(std::string_view word, const std::vector<std::string>& candidates);

// "1.50 GB".
std::string format_bytes(int64_t bytes);

// "1,234,567".
std::string format_count(int64_t count);

// "1 row", "2,048 rows".
std::string count_of(int64_t count, std::string_view noun);

// "42s", "3m 05s", "2h 10m" or "3d 04h".
std::string format_duration(double seconds);

}  // namespace braise
