#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace braise {

// A file of recipes/, compiled into the program. `name` is its place among the groups, without ".yaml":
// "config", "cluster/slurm", "recipes/fine-tuning/lora".
struct BuiltInFile {
  std::string_view name;
  std::string_view text;
};
std::span<const BuiltInFile> built_in_files();

struct CatalogEntry {
  std::string name;
  std::string summary;  // The comment on the file's first line.
};

// The recipes whose name or summary holds `word`, in any letter case.
std::vector<CatalogEntry> search_catalog(std::string_view word);

}  // namespace braise
