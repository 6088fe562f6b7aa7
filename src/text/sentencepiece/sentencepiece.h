// A tokenizer.model, which the SentencePiece library runs. The library brings protobuf and Abseil, which
// would slow every command's start, so it lies behind a module that is loaded on demand.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace braise {

struct TextFiles;
struct TokenizerFile;

// Thread-safe.
class SentencePiece {
 public:
  struct Piece {
    std::string text;
    bool is_special;
    float score;
  };

  virtual ~SentencePiece() = default;

  // Appends the ids. `first`: the text starts the whole input, and does not follow an added token.
  virtual void encode(std::string_view text, bool first, std::vector<int32_t>& ids) const = 0;

  std::vector<Piece> pieces;  // By id.
  int32_t start_id = -1;
  int32_t end_id = -1;
  bool adds_space = false;  // Before the first text.
};

// Null without a tokenizer.model in `files`. Gives tokenizer_config the start and end tokens that it lacks.
std::shared_ptr<const SentencePiece> load_sentencepiece(TextFiles& files);

// The tokenizer.json that spells and decodes the same ids.
TokenizerFile describe_sentencepiece(const SentencePiece& model, const TextFiles& files);

}  // namespace braise

// The module's entry. Null if `bytes` are no model. The flags say which texts get the model's leading space.
extern "C" __attribute__((visibility("default"))) braise::SentencePiece* braise_open_sentencepiece(
    const std::string& bytes, bool space_before_first, bool space_before_others);
