#include "base/error.h"
#include "base/terminal.h"
#include "cli/command.h"
#include "recipe/catalog.h"

namespace braise {
namespace {

int list_recipes(const Invocation& invocation) {
  if (invocation.words.size() > 1) refuse("`braise recipes` takes one word to search for, or none");
  const std::string word = invocation.words.empty() ? "" : invocation.words.front();
  const std::vector<CatalogEntry> entries = search_catalog(word);
  if (invocation.has("--json")) {
    Json list = Json::array();
    for (const auto& [name, summary] : entries) list.push_back({{"name", name}, {"summary", summary}});
    print_json(list);
    return 0;
  }
  size_t width = 0;
  for (const CatalogEntry& entry : entries) width = std::max(width, entry.name.size());
  for (const auto& [name, summary] : entries) print_result(fmt::format("{:<{}}  {}\n", name, width, summary));
  if (entries.empty())
    print_message(fmt::format("No recipe matches '{}'; `braise recipes` lists them all.", word));
  return 0;
}

}  // namespace

Command recipes_command() {
  return {.name = "recipes",
          .words = "[WORD]",
          .help = "List the catalog, or its recipes whose name or summary holds WORD",
          .run = list_recipes};
}

}  // namespace braise
