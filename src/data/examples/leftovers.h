// Judges the fields that a record's shape does not use. Most are labels such as an id or a source. One that
// bears on what the record means is rejected by name, unless model.data.ignored_fields lists it.
#pragma once

#include "data/examples/fields.h"

namespace braise {

// Whether a field of this plain name may be read or rejected, beyond the columns of the shapes.
bool may_bear_on_meaning(std::string_view name);

void check_leftovers(const Members& members, const Example& example, std::string_view other_answer);

// Rejects an image, a video or a sound that the model would never get. `by_value` also knows a file's ending.
void check_for_media(const std::string& name, const Field& field, bool by_value);

// Whether the field says that its message is learned. Nothing if it is no such flag. Rejects a fractional
// weight.
std::optional<bool> read_loss_flag(std::string_view name, const Field& field);

// For a field of an assistant's message.
bool is_assistants_writing(std::string_view name, const Json& value);

// Null, blank, or a container of those.
bool holds_nothing(const Json& value);
// Whether each text in `value` is in the example's messages already.
bool repeats_the_messages(const Json& value, const Example& example);

// "add NAME to model.data.ignored_fields"
std::string advice_to_ignore(std::string_view name);

}  // namespace braise
