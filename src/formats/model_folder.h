// Hugging Face model folders: checking and fingerprinting them.
#pragma once

#include <set>

#include "arch/tensors.h"
#include "base/files.h"
#include "formats/stored_form.h"
#include "job/job.h"

namespace braise {

// The stored tensor that is or holds `tensor`, or null. As in transformers, the files may be those of the
// model without its head, whose names are shorter.
const StoredTensor* find_stored(const TensorFiles& files, const Architecture& architecture,
                                const TensorInfo& tensor);

// Refuses a Hugging Face folder whose weights are damaged, missing, unused or of another shape than
// `architecture` needs. Reads only the files' headers.
void check_model_weights(const fs::path& folder, const Architecture& architecture);

// Refuses if a tensor of `expected` is missing or of another shape or type, or one of `unused` is left over.
void check_tensors(const fs::path& folder, const FindStored& find, const std::vector<TensorInfo>& expected,
                   std::set<std::string> unused, const Json& config = Json::object());

// The tensors of a wrapper's towers, which an export copies.
std::vector<const StoredTensor*> tower_tensors(const TensorFiles& files, const Architecture& architecture);

std::string weights_fingerprint(const TensorFiles& files);

// Sets the fingerprints of the model, its adapter and its guide. They sample every tensor, and so cost
// little.
void fingerprint_starting_weights(Job& job);

// A run's `model` is a link, which moves on as that run trains further. For a link, this is the export beside
// its target that has this fingerprint, or else its target. Any other folder is returned as it is.
std::string weights_behind_link(const std::string& folder, const std::string& wanted_fingerprint);

bool has_tokenizer(const fs::path& folder);

// Refuses a run's folder that was named where one with `wanted_file` is needed, and points to its `link`.
// `for_an_adapter` ends the advice if the folder is an adapter's.
void refuse_run_folder(const fs::path& folder, const char* wanted_file, const char* link,
                       std::string_view for_an_adapter = "");

// `eval` and `export` take a run's name, so people try one in recipes. This is the folder that it may mean.
fs::path folder_meant_by(const std::string& name, const fs::path& results_dir);

}  // namespace braise
