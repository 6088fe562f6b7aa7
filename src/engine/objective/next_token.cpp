// The cross-entropy of the next token, averaged over the step's labelled tokens.
#include <algorithm>

#include "engine/objective/objective.h"

namespace braise {
namespace {

class NextToken : public Objective {
 public:
  explicit NextToken(RowKind rows) : rows_(rows) {}

  RowSource validation_rows(Model& /*model*/, RowSource data) override {
    if (rows_ != RowKind::kPair) return data;
    const auto chosen = [data](int64_t position) {
      Row row = data.read(position);
      row.document_lengths.resize(1);
      row.ids.resize(row.document_lengths[0]);
      row.targets.resize(row.document_lengths[0]);
      return row;
    };
    return {chosen, data.positions};
  }

  double denominator(const TokenCounts& counts) const override {
    return static_cast<double>(std::max<int64_t>(1, counts.labelled_tokens));
  }

  HeadOutput prepare(MicroBatch& /*batch*/) override { return HeadOutput::kLoss; }

 private:
  RowKind rows_;
};

}  // namespace

std::unique_ptr<Objective> make_next_token(const ObjectiveContext& context) {
  return std::make_unique<NextToken>(context.job.objective.rows());
}

}  // namespace braise
