// Finds the result at the end of a worked solution.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace braise {

// The first number after the last "####" or in the last \boxed{}, or else the last number.
std::optional<double> final_number(std::string_view text);

// What the last \boxed{} holds, or else what follows the last "####" or "answer is", or else the whole text.
std::string final_expression(std::string_view text);

// Whether they are spelled alike but for LaTeX's layout, or have the same value.
bool is_same_expression(std::string_view answer, std::string_view reference);

}  // namespace braise
