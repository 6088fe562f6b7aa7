// Tokenizes the start of the data without writing shards, and formats it as text or JSON.
#include "data/preview/preview.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/strings.h"
#include "base/terminal.h"
#include "data/corpora.h"
#include "data/preview/summary.h"
#include "data/tally.h"
#include "data/tokenized_files.h"
#include "data/vocabulary/job_tokenizer.h"
#include "formats/tokens/token_shards.h"
#include "image/image.h"
#include "text/tokenizer.h"

namespace braise {
namespace {

// Limits on what is shown and counted, since one record may be a text file of any size.
constexpr size_t kMostTokensInJson = size_t{4} << 20;
constexpr size_t kMostTokensInText = 2048;
constexpr int64_t kTokensToCount = int64_t{4} << 20;
constexpr size_t kImagesToCount = 200;

struct Shown {
  TokenizedExample tokenized;  // With labels, and the passages of a text file joined.
  bool shortened = false;
  std::string source;
};

struct Preview {
  Sources sources;
  std::unique_ptr<TextModel> tokenizer;
  std::vector<Shown> records;
  Tally tally;
  Summary summary;
  int64_t counted_records = 0;
  int64_t counted_tokens = 0;
  bool counted_all = true;
  std::string reading;
};

void show(TokenizedExample& tokenized, size_t most_tokens, Shown& shown) {
  if (tokenized.first || tokenized.kind != TokenizedExample::Kind::kText) {
    shown.source = tokenized.location.text();
    shown.tokenized = std::move(tokenized);
  } else {
    shown.tokenized.ids.insert(shown.tokenized.ids.end(), tokenized.ids.begin(), tokenized.ids.end());
  }
  if (shown.tokenized.kind != TokenizedExample::Kind::kText || shown.tokenized.ids.size() <= most_tokens)
    return;
  shown.tokenized.ids.resize(most_tokens);
  shown.tokenized.ids.shrink_to_fit();
  shown.shortened = true;
}

// Shows each pair as its two sides.
std::vector<Shown> with_pairs_apart(std::vector<Shown> records) {
  std::vector<Shown> apart;
  for (Shown& shown : records) {
    if (shown.tokenized.kind != TokenizedExample::Kind::kPair) {
      apart.push_back(std::move(shown));
      continue;
    }
    const auto rejected = static_cast<int64_t>(shown.tokenized.document_starts.front());
    for (const bool is_chosen : {true, false}) {
      Shown& side = apart.emplace_back(shown);
      side.source += is_chosen ? ", chosen" : ", rejected";
      for (std::vector<int32_t>* values : {&side.tokenized.ids, &side.tokenized.labels})
        values->erase(values->begin() + (is_chosen ? rejected : 0),
                      is_chosen ? values->end() : values->begin() + rejected);
    }
  }
  return apart;
}

// The first documents, in the order of the corpora.
Preview preview_corpora(Job& job, int64_t limit, size_t most_tokens) {
  DataCache none({}, DataCache::Use::kOnce);
  const PlannedCorpora corpora = plan_corpora(job, none, [](const std::string&) {});
  Preview preview{.tokenizer = load_tokenizer(job),
                  .counted_records = corpora.train.counts.records,
                  .counted_tokens = corpora.train.counts.tokens,
                  .reading = corpora.train.sources.readings.front()};
  preview.sources.warnings = corpora.warnings;
  for (const BlendPlan::Part& part : corpora.train.plan.parts) {
    const MegatronCorpus corpus(part.prefix);
    const int64_t end = part.first_token + part.tokens;
    for (int64_t first = part.first_token; first < end && std::ssize(preview.records) < limit;) {
      const int64_t next = corpus.document_after(first);
      const int64_t length = std::min(end, corpus.document_start(next)) - first;
      const int64_t shown = std::min(length, static_cast<int64_t>(most_tokens));
      TokenizedExample tokenized{.ids = corpus.read(first, shown, job.model.architecture.vocab)};
      tokenized.labels = tokenized.ids;
      if (job.data.corpora->mask_document_ends || first == part.first_token) tokenized.labels[0] = kNoTarget;
      preview.records.push_back(
          {tokenized, shown < length, fmt::format("{}.bin, document {}", part.prefix, next)});
      first += length;
    }
  }
  return preview;
}

// Reads on past the records to show, until it has seen `tokens_to_count` tokens.
Preview read_preview(Job& job, int64_t limit, size_t most_tokens, int64_t tokens_to_count) {
  if (job.data.synthetic) {
    refuse("model.data.use_synthetic_data is on, so the rows are random ids and there is nothing to preview");
  }
  if (job.data.corpora) return preview_corpora(job, limit, most_tokens);
  if (job.data.max_records > 0) limit = std::min(limit, job.data.max_records);
  Preview preview{.sources = find_sources(job.data, DataSplit::kTrain), .tokenizer = load_tokenizer(job)};
  check_columns_apply(job, preview.sources);
  bool showing = false;
  int64_t shown_records = 0;
  size_t counted_images = 0;
  const auto wants_more = [&] {
    return shown_records < limit ||
           (preview.counted_tokens < tokens_to_count && counted_images < kImagesToCount);
  };
  bool at_limit = false;
  const auto consume = [&](TokenizedExample& tokenized) {
    at_limit = tokenized.first && job.data.weights.empty() &&
               preview.counted_records == job.data.max_records && job.data.max_records > 0;
    if (at_limit) return false;
    preview.tally.add(tokenized);
    preview.summary.add(tokenized);
    preview.counted_records += tokenized.first ? 1 : 0;
    preview.counted_tokens += std::ssize(tokenized.ids);
    counted_images += tokenized.images.size();
    const bool last = tokenized.last;
    if (tokenized.first) {
      showing = tokenized.problem.empty() && shown_records < limit;
      shown_records += showing ? 1 : 0;
    }
    if (showing && (tokenized.first || tokenized.kind != TokenizedExample::Kind::kText))
      preview.records.emplace_back();
    if (showing) show(tokenized, most_tokens, preview.records.back());
    showing = showing && !last && !preview.records.back().shortened;
    // Within a text file, read on only to count tokens.
    const bool go_on = showing || (last ? wants_more() : preview.counted_tokens < tokens_to_count);
    preview.counted_all = preview.counted_all && go_on;
    return go_on;
  };
  std::set<fs::path> starts_a_source;
  for (size_t index = 0; index < job.data.weights.size(); ++index) {
    DataSpec one = job.data;
    one.train = {job.data.train.at(index)};
    starts_a_source.insert(find_sources(one, DataSplit::kTrain).files.front().path);
  }
  for (const SourceFile& file : preview.sources.files) {
    if (starts_a_source.contains(file.path)) shown_records = 0;
    if (wants_more() && !at_limit) for_each_example({&file, 1}, job, preview.tokenizer.get(), consume);
  }
  if (preview.records.empty()) {
    refuse("{} ({}): {}", recipe_key(DataSplit::kTrain), list_some(job.data.train),
           preview.tally.explain_emptiness(job.data.row_length));
  }
  preview.reading = fmt::format("{}", fmt::join(preview.tally.readings(), "; "));
  preview.records = with_pairs_apart(std::move(preview.records));
  for (Shown& shown : preview.records) {
    if (shown.tokenized.kind != TokenizedExample::Kind::kText || shown.tokenized.ids.empty()) continue;
    shown.tokenized.labels = shown.tokenized.ids;
    shown.tokenized.labels[0] = kNoTarget;
  }
  return preview;
}

std::string spell(std::span<const int32_t> ids, const TextModel* tokenizer) {
  if (tokenizer != nullptr && std::ranges::max(ids) < tokenizer->vocabulary_size())
    return tokenizer->decode(ids, false);
  return fmt::format(" {} ", fmt::join(ids, " "));
}

// A decoder may strip the space that starts its input, so a stretch is spelled after the token before it.
std::string spell_stretch(std::span<const int32_t> ids, size_t from, size_t to, const TextModel* tokenizer) {
  const size_t lead = tokenizer != nullptr ? std::min<size_t>(from, 1) : 0;
  const std::string run = spell(ids.subspan(from - lead, to - from + lead), tokenizer);
  const std::string before = lead > 0 ? spell(ids.subspan(from - 1, 1), tokenizer) : "";
  return run.starts_with(before) ? run.substr(before.size()) : spell(ids.subspan(from, to - from), tokenizer);
}

// For text that is made of ordinary tokens.
std::string quote_spellings(const std::string& text, const Tokenizer& tokenizer) {
  std::string quoted;
  size_t from = 0;
  for (auto match = tokenizer.find_spelling(text, 0); match;
       match = tokenizer.find_spelling(text, match->range.end)) {
    if (!tokenizer.is_special(match->id)) continue;
    quoted += fmt::format("{}«{}»", text.substr(from, match->range.begin - from), tokenizer.token(match->id));
    from = match->range.end;
  }
  return quoted + text.substr(from);
}

std::string marked_text(const TokenizedExample& tokenized, const TextModel* tokenizer) {
  const std::span<const int32_t> ids = tokenized.ids;
  const auto is_learned = [&](size_t at) { return at < ids.size() && tokenized.labels[at] != kNoTarget; };
  const auto is_special = [&](size_t at) {
    return tokenizer != nullptr && tokenizer->tokenizer().is_special(ids[at]);
  };
  std::string text;
  for (size_t from = 0, to = 0; from < ids.size(); from = to) {
    while (to < ids.size() && is_learned(to) == is_learned(from) && is_special(to) == is_special(from)) ++to;
    if (is_learned(from) && (from == 0 || !is_learned(from - 1))) text += "⟦";
    const std::string stretch = spell_stretch(ids, from, to, tokenizer);
    text +=
        tokenizer == nullptr || is_special(from) ? stretch : quote_spellings(stretch, tokenizer->tokenizer());
    if (is_learned(from) && !is_learned(to)) text += "⟧";
  }
  return printable(text);
}

std::string describe_overlap(const Job& job, const Preview& preview) {
  if (job.data.validation.empty()) {
    return job.data.held_out_share > 0
               ? "Overlap with validation: none, since a held-out record's duplicates are held out too.\n"
               : "";
  }
  Summary validation;
  const Sources sources = find_sources(job.data, DataSplit::kValidation);
  for_each_example(sources.files, job, preview.tokenizer.get(), [&](TokenizedExample& tokenized) {
    validation.add(tokenized);
    return validation.tokens() < kTokensToCount;
  });
  return validation.describe_overlap(preview.summary);
}

Json image_sizes(const TokenizedExample& tokenized) {
  Json sizes = Json::array();
  for (const std::string& bytes : tokenized.images) {
    const Image image = decode_image(bytes);
    sizes.push_back({{"width", image.width}, {"height", image.height}});
  }
  return sizes;
}

std::string describe_images(const TokenizedExample& tokenized) {
  std::string text;
  for (const Json& size : image_sizes(tokenized))
    text += fmt::format(", an image of {} x {}", size["width"].get<int>(), size["height"].get<int>());
  return text;
}

}  // namespace

// Ids go straight to text, since millions of them as Json values would take a gigabyte.
void preview_json(Job job, int64_t limit, const std::function<void(std::string_view)>& write) {
  const Preview preview = read_preview(job, limit, kMostTokensInJson, 0);
  std::string_view before = "[\n";
  for (const auto& [tokenized, shortened, source] : preview.records) {
    Json rest = {{"source", source},
                 {"truncated", tokenized.truncated},
                 {"dropped", tokenized.dropped},
                 {"shown_in_part", shortened}};
    if (job.model.architecture.vision) rest["images"] = image_sizes(tokenized);
    // All in ASCII, which a terminal gets unchanged.
    const std::string escaped = rest.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
    write(fmt::format(R"({}  {{"input_ids":[{}],)", std::exchange(before, ",\n"),
                      fmt::join(tokenized.ids, ",")));
    write(fmt::format(R"("labels":[{}],{})", fmt::join(tokenized.labels, ","), escaped.substr(1)));
  }
  write(preview.records.empty() ? "[]\n" : "\n]\n");
}

PreviewText preview_text(Job job, int64_t limit) {
  const Preview preview = read_preview(job, limit, kMostTokensInText, kTokensToCount);
  std::string text =
      job.objective.grpo ? "The model learns from its own answers to these prompts.\n"
      : job.objective.rows() == RowKind::kPair
          ? "The model learns to prefer each chosen answer ⟦in brackets⟧ to the rejected one.\n"
          : "The model learns to predict what is ⟦in brackets⟧.\n";
  text += "Ordinary text that only spells a special token is «in quotes».\n\n";
  for (const auto& [tokenized, shortened, source] : preview.records) {
    const int64_t learned = std::ssize(tokenized.labels) - std::ranges::count(tokenized.labels, kNoTarget);
    text +=
        fmt::format("--- {}: {}{} tokens, {} {}{}{}{}\n{}\n\n", source, shortened ? "the first " : "",
                    format_count(std::ssize(tokenized.ids)), format_count(learned),
                    tokenized.kind == TokenizedExample::Kind::kPair ? "scored" : "learned",
                    describe_images(tokenized), tokenized.truncated ? ", truncated" : "",
                    tokenized.dropped ? ", dropped" : "", marked_text(tokenized, preview.tokenizer.get()));
  }
  const Tally& tally = preview.tally;
  text += fmt::format(
      "Read as {}.\n{}: {}, {} tokens; {} truncated, {} dropped, {} skipped.\n", preview.reading,
      preview.counted_all ? "In all" : "In the start of the data (`data prepare` counts all of it)",
      count_of(preview.counted_records, "record"), format_count(preview.counted_tokens),
      format_count(tally.truncated()), format_count(tally.dropped()), format_count(tally.skipped()));
  if (!job.data.corpora) text += preview.summary.describe() + describe_overlap(job, preview);
  std::vector<std::string> warnings = tally.warnings(job.data.row_length);
  warnings.insert(warnings.begin(), preview.sources.warnings.begin(), preview.sources.warnings.end());
  return {text, warnings};
}

}  // namespace braise
