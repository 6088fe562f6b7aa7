// The record in an export: whose it is, and what each of its files held. See docs/formats.md.
#pragma once

#include <optional>
#include <string>

#include "formats/ownership.h"
#include "formats/run_names.h"

namespace braise {

// Call once every other file is written.
void write_export_record(const fs::path& folder, const std::string& owner);

// Nothing if the folder has no record that can be read.
std::optional<std::string> export_owner(const fs::path& folder);

// Whether it holds a model or an adapter, whoever wrote that.
bool holds_a_model(const fs::path& folder);

// None unless the record names `owner`.
OwnFiles own_export_files(const fs::path& folder, const std::string& owner);

// As replace_own_files(). A model that is not on record as the owner's makes way whole, since its files must
// not mix with the new one's.
std::optional<fs::path> replace_export(const fs::path& folder, const std::string& owner,
                                       AtomicDirectory& next);

}  // namespace braise
