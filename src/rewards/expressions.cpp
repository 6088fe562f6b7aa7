// Evaluates an expression while it is parsed, with arbitrary values for its unknowns.
#include "rewards/expressions.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <numbers>
#include <set>

#include "base/numbers.h"
#include "base/random.h"

namespace braise {
namespace {

constexpr size_t kLongestExpression = 200;  // It also bounds the recursion.
constexpr size_t kMostUnknowns = 2;         // More are taken for a word.
constexpr int kTrials = 16;
constexpr double kAgreement = 1e-12;
constexpr double kLargestValue = 1e11;  // Past it, integers that differ would agree.

// The value is NaN if the text cannot be read.
class Evaluation {
 public:
  Evaluation(std::string_view text, int trial) : rest_(text), trial_(trial) {}

  double value() {
    const double found = sum();
    return is_readable_ && rest_.empty() && unknowns_.size() <= kMostUnknowns ? found : std::nan("");
  }

 private:
  bool take(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  bool is_at_digit() const {
    return !rest_.empty() && std::isdigit(static_cast<unsigned char>(rest_[0])) != 0;
  }
  bool is_at_letter() const {
    return !rest_.empty() && std::isalpha(static_cast<unsigned char>(rest_[0])) != 0;
  }

  double give_up() {
    is_readable_ = false;
    rest_ = {};
    return 0;
  }

  double sum() {
    double total = product();
    while (rest_.starts_with('+') || rest_.starts_with('-')) total += product();
    return total;
  }

  double product() {
    double total = signed_term();
    while (true) {
      if (take("*") || take("\\cdot") || take("\\times")) {
        total *= signed_term();
      } else if (take("/") || take("\\div")) {
        total /= signed_term();
      } else {
        return total;
      }
    }
  }

  // Factors side by side bind before a slash does. A number is never the later one: 2^10 is not 2^1 * 0.
  double signed_term() {
    if (take("-")) return -signed_term();
    take("+");
    double total = power();
    while (is_at_letter() || rest_.starts_with('(') || rest_.starts_with("\\frac") ||
           rest_.starts_with("\\sqrt") || rest_.starts_with("\\pi"))
      total *= power();
    return total;
  }

  double power() {
    const double base = is_at_digit() || rest_.starts_with('.') ? number() : argument();
    if (!take("^")) return base;
    const double exponent = argument();
    return std::isnan(base + exponent) ? std::nan("") : std::pow(base, exponent);
  }

  // A whole number before a fraction may be a product or a mixed number.
  double number() {
    const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789."));
    rest_.remove_prefix(digits.size());
    const std::optional<double> found = parse_number<double>(digits);
    return found && !rest_.starts_with("\\frac") ? *found : give_up();
  }

  double enclosed(std::string_view close) {
    const double inside = sum();
    return take(close) ? inside : give_up();
  }

  // One digit or letter, a group, or a command with its own arguments.
  double argument() {
    if (take("{")) return enclosed("}");
    if (take("(")) return enclosed(")");
    if (take("\\pi")) return std::numbers::pi;
    if (take("\\frac")) {
      const double above = argument();
      return above / argument();
    }
    if (take("\\sqrt")) {
      const double degree = take("[") ? enclosed("]") : 2;
      const double inside = argument();
      return degree == 3 ? std::cbrt(inside) : std::pow(inside, 1 / degree);
    }
    const bool is_digit = is_at_digit();
    if (!is_digit && !is_at_letter()) return give_up();
    const char symbol = rest_.front();
    rest_.remove_prefix(1);
    if (is_digit) return symbol - '0';
    unknowns_.insert(symbol);
    // From -4 to 4, so that the root of x^2 is not x.
    constexpr uint64_t kSteps = 1000003;
    return 8 * static_cast<double>(random_word(symbol, trial_) % kSteps) / kSteps - 4;
  }

  std::string_view rest_;
  int trial_;
  bool is_readable_ = true;
  std::set<char> unknowns_;
};

}  // namespace

bool have_equal_values(std::string_view first, std::string_view second) {
  const auto is_word = [](std::string_view text) {
    return std::ranges::all_of(text, [](unsigned char letter) { return std::isalpha(letter) != 0; });
  };
  if (std::max(first.size(), second.size()) > kLongestExpression || (is_word(first) && is_word(second)))
    return false;
  int agreed = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    const double left = Evaluation(first, trial).value();
    const double right = Evaluation(second, trial).value();
    if (!(std::abs(left) < kLargestValue) && !(std::abs(right) < kLargestValue)) continue;
    if (!(std::abs(left - right) <= kAgreement * std::min(std::abs(left), std::abs(right)))) return false;
    ++agreed;
  }
  return agreed > 0;
}

}  // namespace braise
