// Reads a pair or a chat from a record's columns, with all that goes with it.
#pragma once

#include "data/examples/fields.h"

namespace braise {

// The columns that make a shape, as plain names.
struct ColumnSet {
  Example::Shape shape;
  std::string first;
  std::string second;          // Of a pair.
  bool takes_context = false;  // An `input` or `context` is part of the prompt, even if that repeats it.
  bool is_preference =
      false;  // `first` is the answer to read, and `second` the one that it is compared with.
};

void read_turns(Members& members, const ColumnSet& set, Example& example);

}  // namespace braise
