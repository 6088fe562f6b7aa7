// What a recipe leaves to Braise. A new run chooses it from the data, never from the hardware, and a run that
// continues reads it back. See docs/training.md.
#pragma once

#include <set>
#include <string>

#include "job/job.h"

namespace braise {

struct OpenChoices {
  // For a new run.
  bool fits_rows = false;      // data.row_length grows to hold every chat and pair.
  int64_t longest_row = 0;     // The limit of that growth.
  bool picks_packing = false;  // Rows are packed only if that leaves enough steps.
  bool fits_batch = false;     // batch.global_rows is an upper limit, lowered for small data.
  bool fits_warmup = false;    // Likewise schedule.warmup_steps.
  bool fits_epochs = false;    // max_epochs is an upper limit, lowered for large data.

  // For a run that continues.
  std::set<std::string> kept_fields;  // JSON pointers into job.json.
  bool keeps_step_count = false;
  bool keeps_epochs = false;
};

// The chats, pairs and captions among the data, before any is cut or packed.
struct DataSurvey {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t longest = 0;
  bool has_other_records = false;  // Text, or rows that came tokenized.
};

// Settles the row length and packing.
void choose_rows(Job& job, const OpenChoices& choices, const DataSurvey& survey);

// Settles the batch and the warm-up, once the rows are laid out.
void choose_steps(Job& job, const OpenChoices& choices, int64_t rows, int64_t tokens);

// Gives `job` what `stored` had wherever the recipe leaves it open. Nothing is left to choose after that.
void keep_choices(Job& job, OpenChoices& choices, const Job& stored);

}  // namespace braise
