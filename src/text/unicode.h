#pragma once

#include <string>
#include <string_view>

// Characters as Hugging Face's `tokenizers` sees them. Every text here is valid UTF-8.
namespace braise {

inline size_t character_length(char lead) {
  const auto byte = static_cast<unsigned char>(lead);
  return byte < 0xc0 ? 1 : byte < 0xe0 ? 2 : byte < 0xf0 ? 3 : 4;
}

char32_t character_at(std::string_view text, size_t at);

// Where the character that ends at `end` starts.
size_t previous_character(std::string_view text, size_t end);

bool is_space(char32_t character);
bool is_numeric(char32_t character);

using CharacterTest = bool (*)(char32_t);

// The end of the run of matching characters that starts at `at`, and the start of the one that ends at `end`.
size_t skip_forward(std::string_view text, size_t at, CharacterTest matches = is_space);
size_t skip_backward(std::string_view text, size_t end, CharacterTest matches = is_space);

std::string lowercase(std::string_view text);

// NFC, NFD, NFKC or NFKD.
std::string normalize_unicode(std::string_view text, bool compatibility, bool compose);

// Byte-level vocabularies spell each byte as one printable character.
void append_byte_characters(std::string& spelled, std::string_view bytes);
// The reverse. A token with a character outside that alphabet is returned as it is.
std::string bytes_of_characters(std::string_view spelled);

}  // namespace braise
