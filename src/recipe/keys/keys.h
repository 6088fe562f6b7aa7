// The one table of keys. Defaults, validation, suggestions and docs/keys.md all come from it.
#pragma once

#include <limits>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "hydra/overrides.h"

namespace braise {

inline constexpr const char* kRunDirKey = "exp_manager.exp_dir";
inline constexpr const char* kLogDirKey = "exp_manager.explicit_log_dir";
inline constexpr const char* kCheckpointDirKey = "exp_manager.checkpoint_dir";
inline constexpr const char* kFinalExportKey = "exp_manager.export_full_model.final_export_dir";
inline constexpr const char* kResumeKey = "exp_manager.resume_from_checkpoint";
inline constexpr const char* kAdapterKey = "model.peft.initial_adapter";
inline constexpr const char* kModelKey = "model.hf_model_name_or_path";
inline constexpr const char* kTeacherKey = "model.objective.teacher";
inline constexpr const char* kReferenceKey = "model.objective.reference";
inline constexpr const char* kRewardKey = "model.objective.reward";
inline constexpr const char* kTokenizerKey = "model.data.tokenizer_name";
inline constexpr const char* kTemplateKey = "model.data.chat_template";

// The table also takes the names of fp16, so that the refusal can give the reason.
inline constexpr const char* kPrecisionKeys[] = {"trainer.precision", "model.precision"};
inline constexpr std::string_view kSupportedPrecisions[] = {"bf16",    "bf16-mixed", "32",
                                                            "32-true", "fp32",       "auto"};

struct Dialect;

enum class Type {
  kBool,
  kInteger,
  kNumber,
  kWord,  // only `words`
  kText,
  kTexts,  // one text, or a list of them
  kNumberPair,
  kList,      // of anything
  kAnyValue,  // its reader checks it
  kAnything,  // a map; not checked, and neither is anything beneath it
};

// What kind of path a key holds. Mounts, the checks of volumes and the handling of s3:// all go by this.
enum class PathRole {
  kNone,
  kInput,         // Files, folders or globs. An s3:// address is fetched.
  kModel,         // A Hub name or a folder. An s3:// address is fetched.
  kDiskInput,     // It is read in place, so it cannot be in S3. Its reader calls Settings::check_exists().
  kOutput,        // A folder that the job creates.
  kBucketOutput,  // The same, or an s3:// address that it is copied to.
  kCode,          // A program, image or repository, which the workload's reader locates.
};

inline constexpr double kNoBound = std::numeric_limits<double>::infinity();

// The values that a key takes.
struct Domain {
  Type type;
  std::string_view words = {};  // Allowed beside the type's values, separated by '|'.
  double minimum = -kNoBound;
  double maximum = kNoBound;
  bool open_minimum = false;
  bool open_maximum = false;
  PathRole role = PathRole::kNone;
};

enum class Effect { kHonoured, kNone };

struct Key {
  std::string_view name;  // Within its section.
  Domain domain;
  std::string_view fallback;  // In override syntax. Empty: unset, and `meaning` says what follows.
  std::string_view meaning;
  Effect effect = Effect::kHonoured;
};

struct KeySection {
  std::string_view title;
  std::string_view prefix;  // "recipes.model."
  std::span<const Key> keys;
};

std::span<const KeySection> key_sections();

// The native keys and one dialect's, by whole path: "recipes.model.seed".
class KeyTable : public KnownKeys {
 public:
  explicit KeyTable(const Dialect& dialect);

  const std::vector<std::string>& paths() const { return order_; }  // Of the keys, in the order of the table.
  const Key* find(const std::string& path) const;
  // The keys that have one of `roles`, in the order of the table and without "recipes.".
  std::vector<std::string> path_keys(std::initializer_list<PathRole> roles) const;
  // A key, a block, or anything beneath a key that takes anything.
  bool knows(const std::string& path) const override;
  bool is_block(const std::string& path) const override;
  std::vector<std::string> synonyms(const std::string& path) const override;
  std::string describe_unknown(const std::string& path,
                               const std::vector<std::string>& more_paths) const override;

 private:
  std::map<std::string, const Key*> paths_;  // Null for a block.
  std::vector<std::string> order_;
};

const KeyTable& keys_of(const Dialect& dialect);
const KeyTable& native_keys();

// Null if it has none.
Json default_value(const Key& key);

// "a whole number, at least 1"
std::string describe(const Domain& domain);

// The table as docs/keys.md, as a list of objects, and as a JSON Schema of recipe files for editors.
std::string key_reference();
Json key_reference_json();
Json recipe_schema();

}  // namespace braise
