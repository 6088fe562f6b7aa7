// The rewards that Braise has built in. docs/evaluation.md defines each.
#pragma once

#include <string>
#include <string_view>

#include "data/questions/question.h"

namespace braise {

// Why the preset cannot score answers to the question, or "".
std::string obstacle_to_scoring(std::string_view preset, const Question& question);

// Any reasoning before the answer is passed over.
bool is_right(std::string_view preset, std::string_view answer, const Question& question);

}  // namespace braise
