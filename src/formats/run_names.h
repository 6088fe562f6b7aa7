// The names in a run's folder, for both programs. docs/runs.md shows the tree. Stored runs depend on them.
#pragma once

#include <array>

namespace braise {

inline constexpr const char* kJobFile = "job.json";
inline constexpr const char* kRecipeFile = "resolved-recipe.yaml";
inline constexpr const char* kMetricsFile = "metrics.jsonl";
inline constexpr const char* kAttemptsFile = "attempts.json";
inline constexpr const char* kOutcomeFile = "outcome.json";
inline constexpr const char* kReferenceScoresFile = "reference-scores.bin";
inline constexpr const char* kTraceFile = "trace.json";
inline constexpr const char* kEventFilePrefix = "events.out.tfevents.";
inline constexpr const char* kLogFolder = "logs";
inline constexpr const char* kDryRunFolder = "dry-run";
inline constexpr const char* kModelLink = "model";
inline constexpr const char* kAdapterLink = "adapter";

// In checkpoint.dir. The first of each pair is for full training, and the second for LoRA.
inline constexpr std::array kCheckpointFolders = {"sharded", "peft_sharded"};
inline constexpr std::array kExportFolders = {"full", "peft_full"};
inline constexpr const char* kCheckpointPrefix = "step_";
inline constexpr const char* kExportPrefix = "steps_";
inline constexpr const char* kFinishFolder = "finished";  // A manifest alone, for a run that saved nothing.

inline constexpr const char* kManifestFile = "manifest.json";  // In a checkpoint.
inline constexpr const char* kMergedFolder = "final-model";    // In an adapter's export: the merged model.
inline constexpr const char* kModelCard = "README.md";
inline constexpr const char* kExportRecord = ".braise-export.json";

}  // namespace braise
