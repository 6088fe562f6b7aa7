#include "recipe/catalog.h"

#include "recipe/node.h"

namespace braise {

std::span<const BuiltInFile> built_in_files() {
  static constexpr BuiltInFile kFiles[] = {
#include "built_in_files.inc"
  };
  return kFiles;
}

std::vector<CatalogEntry> search_catalog(std::string_view word) {
  constexpr std::string_view kGroup = "recipes/";
  constexpr std::string_view kComment = "# ";
  std::vector<CatalogEntry> entries;
  for (const auto& [name, text] : built_in_files()) {
    if (!name.starts_with(kGroup)) continue;
    const std::string_view first_line = text.substr(0, text.find('\n'));
    entries.push_back(
        {std::string(name.substr(kGroup.size())),
         std::string(first_line.starts_with(kComment) ? first_line.substr(kComment.size()) : "")});
  }
  std::erase_if(entries, [&](const CatalogEntry& entry) {
    return lower_case(entry.name + " " + entry.summary).find(lower_case(word)) == std::string::npos;
  });
  return entries;
}

}  // namespace braise
