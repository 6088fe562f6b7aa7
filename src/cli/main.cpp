#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/command.h"

namespace braise {
namespace {

using Arguments = std::vector<std::string>;

std::string overview(const std::vector<Command>& commands) {
  std::string text =
      "Braise trains and fine-tunes language models from recipes.\n\nUsage: braise COMMAND ...\n\n";
  for (const Command& command : commands) {
    text += fmt::format("  {:<14}{}\n", command.name, command.help.substr(0, command.help.find('\n')));
  }
  return text +
         "\n`braise COMMAND --help` lists a command's options, and `braise --version` prints the version.\n"
         "New here? Try `braise run quickstart`.\n";
}

std::string command_help(const Command& command) {
  std::string text =
      fmt::format("Usage: braise {} {} [OPTION...]\n\n{}\n\n", command.name, command.words, command.help);
  for (const Option& option : command.options) {
    text += fmt::format("  {:<26}{}\n", option.name + " " + option.value_name, option.help);
  }
  return text;
}

// Takes the command's name out of `arguments`. It is not left to the parser, which would also see a command
// in a later word such as `run.name=a`.
Command take_command(const std::vector<Command>& commands, Arguments& arguments) {
  const auto first = std::ranges::find_if(arguments, [](const auto& word) { return !word.starts_with('-'); });
  if (first == arguments.end()) refuse("a command is needed; `braise --help` lists them");
  const std::string two_words = first + 1 == arguments.end() ? *first : *first + " " + first[1];
  std::vector<std::string> names;
  std::vector<std::string> group;
  for (const Command& command : commands) {
    if (command.name == *first || command.name == two_words) {
      arguments.erase(first, first + (command.name == *first ? 1 : 2));
      return command;
    }
    names.push_back(command.name);
    if (command.name.starts_with(*first + " ")) group.push_back(command.name);
  }
  if (!group.empty())
    refuse("'{}' is not a command; use `braise {}`", two_words, fmt::join(group, "` or `braise "));
  const std::string nearest = nearest_word(*first, names);
  if (!nearest.empty()) refuse("'{}' is not a command; did you mean `braise {}`?", *first, nearest);
  refuse("'{}' is not a command; `braise --help` lists them", *first);
}

[[noreturn]] void refuse_option(const Command& command, const std::string& word) {
  std::vector<std::string> names;
  names.reserve(command.options.size());
  for (const Option& option : command.options) names.push_back(option.name);
  const std::string name = word.substr(0, word.find('='));  // The value may be a secret.
  const std::string nearest = nearest_word(name, names);
  if (!nearest.empty()) refuse("`braise {}` has no option {}; did you mean {}?", command.name, name, nearest);
  refuse("`braise {0}` has no option {1}; `braise {0} --help` lists them", command.name, name);
}

// Empty if the user asks for help. Positional words are the parser's "extras", which it leaves untouched.
std::optional<Invocation> parse(const Command& command, Arguments arguments) {
  Invocation invocation;
  CLI::App parser;
  parser.allow_extras();
  for (const Option& option : command.options) {
    if (option.value_name.empty()) {
      parser.add_flag(option.name)->disable_flag_override();
    } else {
      parser.add_option(option.name)->type_name(option.value_name);
    }
  }
  std::ranges::reverse(arguments);  // The order that the parser wants.
  try {
    parser.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse("{}; see `braise {} --help`", error.what(), command.name);
  }
  for (const Option& option : command.options) {
    const auto& values = parser.get_option(option.name)->results();
    if (values.empty()) continue;
    if (values.size() > 1 && !option.value_name.empty()) refuse("{} is given more than once", option.name);
    invocation.options[option.name] = option.value_name.empty() ? "" : values.front();
  }
  bool options_ended = false;
  for (const std::string& word : parser.remaining()) {
    if (!options_ended && word == "--") {
      options_ended = true;
    } else if (!options_ended && word.size() > 1 && word.starts_with('-')) {
      refuse_option(command, word);
    } else {
      invocation.words.push_back(word);
    }
  }
  return invocation;
}

int dispatch(Arguments arguments) {
  const std::vector<Command> commands = all_commands();
  if (!arguments.empty() && arguments.front() == "help") arguments.front() = "--help";
  if (arguments.empty() || arguments == Arguments{"--help"} || arguments == Arguments{"-h"}) {
    print_result(overview(commands));
    return 0;
  }
  if (arguments.front() == "--version") {
    print_result("braise " BRAISE_VERSION "\n");
    return 0;
  }
  Command command = take_command(commands, arguments);
  command.options.push_back({"--json", "", "Print the result as one JSON document"});
  if (const auto invocation = parse(command, arguments)) return command.run(*invocation);
  print_result(command_help(command));
  return 0;
}

int report(const std::exception& error, int status) {
  clear_status();
  print_message(fmt::format("error: {}", error.what()));
  return status;
}

}  // namespace
}  // namespace braise

int main(int argc, char** argv) {
  try {
    const int status = braise::dispatch({argv + 1, argv + argc});
    braise::clear_status();
    return status;
  } catch (const braise::InputError& error) {
    return braise::report(error, braise::kExitBadInput);
  } catch (const std::exception& error) {
    return braise::report(error, braise::kExitFailure);
  }
}
