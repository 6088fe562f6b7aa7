// Counts the records that were truncated, dropped, skipped or otherwise deserve a warning.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "data/tokenized_example.h"

namespace braise {

class Tally {
 public:
  void add(const TokenizedExample& tokenized);

  int64_t truncated() const { return truncated_.count; }
  int64_t dropped() const { return dropped_.count; }
  int64_t skipped() const { return skipped_.count; }
  const std::vector<std::string>& readings() const { return readings_; }
  std::vector<std::string> warnings(int64_t row_length) const;

  // Why the data gave no rows.
  std::string explain_emptiness(int64_t row_length) const;

 private:
  struct Cases {
    int64_t count = 0;
    std::string first;
  };

  Cases truncated_, dropped_, without_targets_, skipped_, titled_;
  std::map<std::string, Cases> warned_;
  std::set<std::string> record_warnings_;  // Each counts once for a record, however many passages it has.
  std::vector<std::string> readings_;
};

}  // namespace braise
