// The calls into the SentencePiece library, built as braise-sentencepiece.so.
#include <sentencepiece_processor.h>

#include <stdexcept>

#include "text/sentencepiece/sentencepiece.h"

namespace {

class Processors : public braise::SentencePiece {
 public:
  bool load(const std::string& bytes, bool space_before_first, bool space_before_others) {
    // Protobuf merges messages that lie end to end, and this one sets normalizer_spec.add_dummy_prefix =
    // false.
    const std::string without_space = bytes + std::string("\x1a\x02\x18\x00", 4);
    if (!first_.LoadFromSerializedProto(space_before_first ? bytes : without_space).ok() ||
        !others_.LoadFromSerializedProto(space_before_others ? bytes : without_space).ok()) {
      return false;
    }
    for (int id = 0; id < first_.GetPieceSize(); ++id)
      pieces.push_back(
          {first_.IdToPiece(id), first_.IsControl(id) || first_.IsUnknown(id), first_.GetScore(id)});
    start_id = first_.bos_id();
    end_id = first_.eos_id();
    adds_space = first_.Normalize("a") != "a";
    return true;
  }

  void encode(std::string_view text, bool first, std::vector<int32_t>& ids) const override {
    std::vector<int> found;
    const auto status = (first ? first_ : others_).Encode(text, &found);
    if (!status.ok()) throw std::runtime_error("SentencePiece: " + status.ToString());
    ids.insert(ids.end(), found.begin(), found.end());
  }

 private:
  sentencepiece::SentencePieceProcessor first_, others_;
};

}  // namespace

braise::SentencePiece* braise_open_sentencepiece(const std::string& bytes, bool space_before_first,
                                                 bool space_before_others) {
  auto model = std::make_unique<Processors>();
  return model->load(bytes, space_before_first, space_before_others) ? model.release() : nullptr;
}
