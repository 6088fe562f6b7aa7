// Reads numbers as people write them, and strips LaTeX down to what decides a value.
#include "rewards/final_answers.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/numbers.h"
#include "base/strings.h"
#include "rewards/expressions.h"
#include "text/pattern.h"

namespace braise {
namespace {

constexpr std::string_view kResultMark = "####";

std::string replaced(std::string_view text, const Pattern& pattern, std::string_view replacement) {
  std::string result;
  pattern.scan(text, [&](ByteRange range, bool is_match) {
    result += is_match ? replacement : text.substr(range.begin, range.end - range.begin);
  });
  return result;
}

// A dash between two terms is no sign, and commas group only threes.
std::vector<double> numbers_in(std::string_view text) {
  static const Pattern kNumber = Pattern::regex(
      R"((?:(?<![0-9A-Za-z)])-[$]?)?(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![0-9A-Za-z.])(?=[.][0-9]))(?:[.][0-9]+)?)");
  std::vector<double> numbers;
  kNumber.scan(text, [&](ByteRange range, bool is_match) {
    if (!is_match) return;
    std::string digits(text.substr(range.begin, range.end - range.begin));
    std::erase_if(digits, [](char letter) { return letter == ',' || letter == '$'; });
    if (const std::optional<double> number = parse_number<double>(digits)) numbers.push_back(*number);
  });
  return numbers;
}

std::optional<std::string_view> last_boxed(std::string_view text) {
  constexpr std::string_view kBox = "\\boxed{";
  const size_t box = text.rfind(kBox);
  if (box == std::string_view::npos) return std::nullopt;
  text.remove_prefix(box + kBox.size());
  int64_t depth = 1;
  for (size_t at = 0; at < text.size(); ++at) {
    depth += text[at] == '{' ? 1 : text[at] == '}' ? -1 : 0;
    if (depth == 0) return text.substr(0, at);
  }
  return std::nullopt;
}

std::string without_layout(std::string_view expression) {
  static const Pattern kLayout = Pattern::regex(
      R"(\s|\\[!,;: ]|\\left|\\right|\\?[$%]|\\[()]|\^\\circ|\^\{\\circ\}|\\(?:text|textbf|mathrm|mbox)(?=\{)|(?<=[0-9])\{,\}(?=[0-9]{3}))");
  static const Pattern kFraction = Pattern::regex(R"(\\[dt]frac)");
  // Braces around one character, or around a word that has lost its command.
  static const Pattern kPlainGroup = Pattern::regex(R"(\{(?=[0-9A-Za-z]\})|(?<=\{[0-9A-Za-z])\})");
  std::string text =
      replaced(replaced(replaced(expression, kLayout, ""), kFraction, "\\frac"), kPlainGroup, "");
  while (text.ends_with('.')) text.pop_back();
  if (text.size() > 2 && text[1] == '=' && text.find('=', 2) == std::string::npos) text.erase(0, 2);
  if (text.starts_with('{') && text.find('}') == text.size() - 1) text = text.substr(1, text.size() - 2);
  return text;
}

// Of a number, A/B or \frac{A}{B}.
std::optional<double> value_of(std::string text) {
  static const Pattern kThousands = Pattern::regex(R"((?<=[0-9]),(?=[0-9]{3}(?![0-9])))");
  text = replaced(text, kThousands, "");
  const double sign = text.starts_with("-\\frac") ? -1 : 1;
  if (const size_t command = text.find("\\frac"); command == (sign < 0 ? 1 : 0)) {
    text.erase(0, command + std::string_view("\\frac").size());
    const size_t cut = text.starts_with('{') ? text.find('}') : 0;
    if (cut >= text.size()) return std::nullopt;
    text.insert(cut + 1, "/");
    std::erase_if(text, [](char letter) { return letter == '{' || letter == '}'; });
  }
  const size_t slash = text.find('/');
  const std::optional<double> above = parse_number<double>(text.substr(0, slash));
  const std::optional<double> below =
      slash == std::string::npos ? 1.0 : parse_number<double>(text.substr(slash + 1));
  return above && below && std::isfinite(*above / *below) ? std::optional(sign * *above / *below)
                                                          : std::nullopt;
}

// An answer may not leave a plain number to be worked out, or repeating the question would earn the reward.
bool is_same_term(const std::string& answer, const std::string& reference) {
  constexpr double kRounding = 1e-14;
  if (const std::optional<double> wanted = value_of(reference)) {
    const std::optional<double> given = value_of(answer);
    return given && std::abs(*given - *wanted) <= kRounding * std::abs(*wanted);
  }
  return !answer.empty() && (answer == reference || have_equal_values(answer, reference));
}

// Of a point or an interval, whose brackets must match.
bool is_same_tuple(const std::string& answer, const std::string& reference) {
  const auto is_tuple = [](const std::string& text) {
    return (text.starts_with('(') || text.starts_with('[')) && (text.ends_with(')') || text.ends_with(']')) &&
           text.find(',') != std::string::npos;
  };
  const auto terms = [](const std::string& text) { return split(text.substr(1, text.size() - 2), ','); };
  return is_tuple(answer) && is_tuple(reference) && answer.front() == reference.front() &&
         answer.back() == reference.back() &&
         std::ranges::equal(terms(answer), terms(reference), is_same_term);
}

}  // namespace

std::optional<double> final_number(std::string_view text) {
  const size_t mark = text.rfind(kResultMark);
  const std::vector<double> marked =
      numbers_in(mark != std::string_view::npos ? text.substr(mark + kResultMark.size())
                                                : last_boxed(text).value_or(""));
  if (!marked.empty()) return marked.front();
  const std::vector<double> all = numbers_in(text);
  return all.empty() ? std::nullopt : std::optional(all.back());
}

std::string final_expression(std::string_view text) {
  if (const std::optional<std::string_view> boxed = last_boxed(text)) return std::string(*boxed);
  const std::string lower = lower_case(text);
  for (const std::string_view mark :
       {kResultMark, std::string_view("answer is:"), std::string_view("answer is")}) {
    if (const size_t at = lower.rfind(mark); at != std::string::npos) {
      const std::string rest = trimmed(text.substr(at + mark.size()));
      return rest.substr(0, std::min(rest.find('\n'), rest.find(". ")));
    }
  }
  return std::string(text);
}

bool is_same_expression(std::string_view answer, std::string_view reference) {
  const std::string given = without_layout(answer);
  const std::string wanted = without_layout(reference);
  return is_same_term(given, wanted) || is_same_tuple(given, wanted);
}

}  // namespace braise
