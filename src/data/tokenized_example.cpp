// Tokenizes each shape of Example, and decides which of its tokens are learned.
#include "data/tokenized_example.h"

#include <algorithm>

#include "arch/vision.h"
#include "base/hash.h"
#include "base/strings.h"
#include "data/examples/encoded_turns.h"
#include "data/examples/image_fields.h"
#include "data/examples/preference_pair.h"
#include "data/passages.h"
#include "data/plain_text.h"
#include "data/questions/prompt_row.h"
#include "data/readers/names.h"
#include "formats/tokens/token_shards.h"
#include "image/image.h"

namespace braise {
namespace {

class RecordTokenizer {
 public:
  RecordTokenizer(const Job& job, const TextModel* tokenizer)
      : job_(job),
        vision_(job.model.architecture.vision),
        tokenizer_(tokenizer),
        rules_{job.data.columns, job.data.ignored_fields, embedding_rows(job.model.architecture),
               vision_.has_value(), tokenizer} {}

  void encode(Record& record, std::vector<TokenizedExample>& examples) const {
    TokenizedExample tokenized{
        .location = record.location, .first = record.first, .last = record.last, .title = record.title};
    const size_t before = examples.size();
    try {
      if (!record.problem.empty()) throw BadRecord(record.problem);
      parse(record);
      if (job_.objective.rows() != RowKind::kDocuments) {
        encode_pair_or_prompt(record, tokenized);
      } else if (record.form == Record::Form::kPassage) {
        encode_passage(record, tokenized);
      } else {
        Example example = read_example(record.fields, rules_);
        load_images(example, tokenized);
        release(record.fields);
        encode_example(example, tokenized, examples);
      }
    } catch (const BadRecord& error) {
      examples.resize(before);
      tokenized.first = record.first;
      tokenized.problem = fmt::format("{}: {}", tokenized.location.text(), error.what());
      tokenized.skipping_helps = dynamic_cast<const BadFile*>(&error) == nullptr;
    }
    examples.push_back(std::move(tokenized));
  }

  std::vector<std::string> image_paths(Record& record) const {
    std::vector<std::string> paths;
    try {
      if (!record.problem.empty()) return paths;
      parse(record);
      const Example example = read_example(record.fields, rules_);
      for (const ImageField& field : example.images) {
        if (const std::optional<std::string_view> path = image_path(field)) paths.emplace_back(*path);
      }
    } catch (const BadRecord&) {
      return paths;  // encode() gets no further.
    }
    return paths;
  }

 private:
  static void parse(Record& record) {
    if (record.form == Record::Form::kJsonText) record.fields = parse_record(std::exchange(record.text, {}));
  }

  // Json's own destructor first moves every value to a stack, which doubles the memory of a long list.
  static void release(Json& fields) {
    for (Json& field : fields) {
      if (field.is_array()) field.get_ref<Json::array_t&>().clear();
    }
    fields = nullptr;
  }

  uint64_t hash_for_split(std::string_view content) const {
    if (job_.data.held_out_share <= 0) return 0;
    Hasher hasher;
    hasher.update_field(std::to_string(job_.seed));
    hasher.update(content);
    return std::stoull(hasher.hex().substr(0, 16), nullptr, 16);
  }

  // They are held out by their prompt, so that none is on both sides.
  void encode_pair_or_prompt(Record& record, TokenizedExample& tokenized) const {
    if (record.form == Record::Form::kPassage) {
      throw BadFile(fmt::format(
          "this is plain text, and the objective {} needs records of {}s, as in a .jsonl or .csv file",
          Json(job_.objective.name).get<std::string>(), job_.objective.row_noun()));
    }
    if (job_.objective.grpo) {
      encode_prompt_row(record, job_, require_tokenizer(tokenizer_, record.location), tokenized);
    } else {
      encode_preference_pair(record.fields, rules_, job_, tokenized);
    }
    const size_t prompt =
        std::ranges::find_if(tokenized.labels, [](int32_t label) { return label != kNoTarget; }) -
        tokenized.labels.begin();
    tokenized.split_hash =
        hash_for_split({reinterpret_cast<const char*>(tokenized.ids.data()), prompt * sizeof(int32_t)});
  }

  // Decoding each now finds damage before a job is queued.
  void load_images(const Example& example, TokenizedExample& tokenized) const {
    for (const ImageField& field : example.images) {
      const fs::path folder = tokenized.location.file->path.parent_path();
      if (const std::optional<std::string_view> path = image_path(field))
        tokenized.image_files.push_back(folder / *path);
      LoadedImage image = load_image(field, folder);
      const std::string damage = refusal_of([&] { decode_image(image.bytes); });
      if (!damage.empty()) reject("{} {}", image.name, damage);
      tokenized.images.push_back(std::move(image.bytes));
    }
  }

  int64_t count_image_tokens(const TokenizedExample& tokenized) const {
    return vision_ ? std::ranges::count(tokenized.ids, vision_->image_token) : 0;
  }

  // The model has no logit for the image token, nor for the other ids past its vocabulary.
  void match_images_to_tokens(TokenizedExample& tokenized) const {
    if (count_image_tokens(tokenized) != std::ssize(tokenized.images)) {
      reject("it has {} image(s), but {} image token(s) (id {}){}", tokenized.images.size(),
             count_image_tokens(tokenized), vision_->image_token,
             tokenized.kind == TokenizedExample::Kind::kTokenized
                 ? "; give the images themselves, in a column `images`"
                 : "; use the vision model's own tokenizer and chat template");
    }
    for (int32_t& label : tokenized.labels) {
      if (label == vision_->image_token) label = kNoTarget;
      if (label >= job_.model.architecture.vocab)
        reject("the label {} is outside the model's vocabulary of {}", label, job_.model.architecture.vocab);
    }
  }

  // Without a chat template, images come before the start token, as the processor puts them.
  void put_images_first(TokenizedExample& tokenized) const {
    tokenized.ids.insert(tokenized.ids.begin(), tokenized.images.size(),
                         static_cast<int32_t>(vision_->image_token));
    tokenized.labels.insert(tokenized.labels.begin(), tokenized.images.size(), kNoTarget);
  }

  void encode_caption(const Example& example, TokenizedExample& tokenized) const {
    encode_text("", example.text, tokenized);
    tokenized.labels = tokenized.ids;
    std::fill_n(tokenized.labels.begin(), std::min(tokenized.labels.size(), tokenizer_->prefix_ids().size()),
                kNoTarget);
    put_images_first(tokenized);
  }

  void encode_passage(const Record& record, TokenizedExample& tokenized) const {
    const std::string_view text = record.text;
    if (const size_t bad = find_invalid_utf8(text); bad != std::string_view::npos) {
      tokenized.location.line += std::ranges::count(text.substr(0, bad), '\n');
      throw BadFile("the text is not UTF-8; save the file again as UTF-8");
    }
    tokenized.reading = "text files";
    const bool context_is_valid = find_invalid_utf8(record.context) == std::string_view::npos;
    encode_text(context_is_valid ? record.context : "", text, tokenized);
    if (record.first) refuse_misnamed_records(*record.location.file, text, job_.data.columns);
  }

  void encode_text(std::string_view context, std::string_view text, TokenizedExample& tokenized) const {
    const TextModel& tokenizer = require_tokenizer(tokenizer_, tokenized.location);
    tokenized.dropped = tokenized.first && tokenized.last && is_blank(text);
    if (tokenized.dropped) return;
    tokenized.ids = tokenized.first ? with_prefix(tokenizer, tokenizer.encode_plain(text))
                                    : encode_after(tokenizer, &TextModel::encode_plain, context, text);
    tokenized.document_starts = find_document_starts(tokenized.ids, tokenizer);
    if (tokenized.last && !ends_with_end_token(text, tokenizer))
      tokenized.ids.push_back(require_end_id(tokenizer));
    tokenized.split_hash = hash_for_split(text);
    if (vision_ && std::ranges::max(tokenized.ids) >= job_.model.architecture.vocab)
      reject("its text spells a token that the model cannot write, such as the image token; remove it");
  }

  // A rendered chat is kept whole if it fits a row, since its answers depend on what comes before them.
  void encode_text_record(const std::string& text, TokenizedExample& tokenized) const {
    encode_text("", text, tokenized);
    if (tokenized.dropped || !tokenized.document_starts.empty() ||
        std::ssize(tokenized.ids) > job_.data.row_length || !is_rendered_chat(text, *tokenizer_)) {
      return;
    }
    tokenized.kind = TokenizedExample::Kind::kWhole;
    tokenized.labels = tokenized.ids;
    tokenized.labels[0] = kNoTarget;
  }

  void take_tokenized(Example& example, TokenizedExample& tokenized) const {
    tokenized.kind = TokenizedExample::Kind::kTokenized;
    tokenized.ids = std::move(example.ids);
    tokenized.labels = std::move(example.labels);
    if (vision_) match_images_to_tokens(tokenized);
    tokenized.split_hash = hash_for_split(
        {reinterpret_cast<const char*>(tokenized.ids.data()), tokenized.ids.size() * sizeof(int32_t)});
    if (const Architecture& model = job_.model.architecture;
        model.learned_positions && std::ssize(tokenized.ids) > model.max_positions) {
      reject("it has {} tokens, but the model has only {} learned positions; shorten it",
             tokenized.ids.size(), model.max_positions);
    }
    if (std::ssize(tokenized.ids) > job_.data.row_length) {
      tokenized.warnings.push_back(
          "came tokenized and longer than model.max_context_width; such a row is used whole, and needs "
          "more memory");
    }
  }

  void fit_to_row(TokenizedExample& tokenized) const {
    tokenized.kind = TokenizedExample::Kind::kWhole;
    if (vision_) match_images_to_tokens(tokenized);
    tokenized.truncated = must_truncate(tokenized.ids.size(), job_.data);
    if (!tokenized.truncated) return;
    tokenized.ids.resize(job_.data.row_length);
    tokenized.ids.shrink_to_fit();
    tokenized.labels.resize(job_.data.row_length);
    tokenized.images.resize(count_image_tokens(tokenized));
  }

  void finish_labels(TokenizedExample& tokenized) const {
    if (std::ssize(tokenized.images) > job_.data.images_per_row) {
      tokenized.warnings.push_back(
          "had more images than model.data.images_per_row; such a record is a row of its own, and needs more "
          "memory");
    }
    if (!tokenized.labels.empty()) tokenized.labels[0] = kNoTarget;  // Nothing comes before it to predict it.
    tokenized.dropped =
        std::ranges::all_of(tokenized.labels, [](int32_t label) { return label == kNoTarget; });
  }

  // `tokenized` becomes the record's last row, and any others are appended to `earlier`.
  void encode_example(Example& example, TokenizedExample& tokenized,
                      std::vector<TokenizedExample>& earlier) const {
    tokenized.reading = std::move(example.reading);
    if (example.from_preference) tokenized.warnings.emplace_back(kOnlyChosenIsLearned);
    if (example.shape == Example::Shape::kText && tokenized.images.empty())
      return encode_text_record(example.text, tokenized);

    std::vector<LabelledTokens> rows;
    if (example.shape == Example::Shape::kTokenized) {
      take_tokenized(example, tokenized);
    } else if (example.shape == Example::Shape::kText) {
      encode_caption(example, tokenized);
      fit_to_row(tokenized);
    } else {
      if (job_.data.held_out_share > 0) tokenized.split_hash = hash_for_split(json_text(example.messages));
      tokenized.kind = TokenizedExample::Kind::kWhole;
      rows = encode_turns(example, require_tokenizer(tokenizer_, tokenized.location), job_, tokenized);
    }
    // Split by the image, so that all questions about one image are on the same side.
    if (!tokenized.images.empty()) tokenized.split_hash = hash_for_split(tokenized.images.front());
    for (LabelledTokens& row : rows) {
      const bool is_last = &row == &rows.back();
      TokenizedExample& target = is_last ? tokenized : earlier.emplace_back(tokenized);
      target.ids = std::move(row.ids);
      // What lies past the row is cut off or refused, and only a vision model checks its labels first.
      const int64_t labelled = std::min(std::ssize(target.ids), vision_ ? INT64_MAX : job_.data.row_length);
      target.labels.assign(target.ids.begin(), target.ids.begin() + labelled);
      for (size_t at = 0; at < target.labels.size(); ++at) {
        if (!row.learned[at]) target.labels[at] = kNoTarget;
      }
      if (vision_ && tokenized.is_bare_pair) put_images_first(target);
      if (!is_last) target.images.resize(std::min<size_t>(target.images.size(), count_image_tokens(target)));
      fit_to_row(target);
      if (is_last) break;
      finish_labels(target);
      target.last = tokenized.first = false;
      tokenized.title.clear();
    }
    finish_labels(tokenized);
  }

  const Job& job_;
  const std::optional<VisionTower>& vision_;
  const TextModel* tokenizer_;
  ExampleRules rules_;
};

}  // namespace

const TextModel& require_tokenizer(const TextModel* tokenizer, const RecordLocation& location) {
  if (tokenizer != nullptr) return *tokenizer;
  refuse(
      "{}: text needs a tokenizer, and the model has none. Set model.data.tokenizer_name to the Hub name or "
      "folder of the one that it is meant for. A model that starts from random weights may also use `bytes`",
      location.text());
}

bool must_truncate(size_t tokens, const DataSpec& data) {
  if (std::cmp_less_equal(tokens, data.row_length)) return false;
  if (data.truncate) return true;
  reject(
      "it has {} tokens, and a row holds {}. Shorten it, raise model.max_context_width if the model "
      "allows, or set model.data.truncate=true to cut off its end",
      tokens, data.row_length);
}

void tokenize_record(Record& record, const Job& job, const TextModel* tokenizer,
                     std::vector<TokenizedExample>& examples) {
  RecordTokenizer(job, tokenizer).encode(record, examples);
}

std::vector<std::string> image_paths_of(Record& record, const Job& job, const TextModel* tokenizer) {
  return RecordTokenizer(job, tokenizer).image_paths(record);
}

}  // namespace braise
