// The reward presets on answers as models write them, and the intervals against published values.
#include <fmt/format.h>
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "rewards/estimates.h"
#include "rewards/presets.h"

namespace braise {
namespace {

struct Case {
  const char *preset, *answer, *reference;
  bool right;
};

TEST(Presets, JudgeAnswersAsAPersonWould) {
  const std::vector<Case> cases = {
      {"exact", " Paris\n", "Paris", true},
      {"exact", "paris", "Paris", false},
      {"exact", "<think>Lyon?</think>\n\nParis", "Paris", true},
      {"contains", "It is ÉPERNAY, I think.", "épernay", true},
      {"contains", "<think>Paris or Lyon", "Paris", false},
      {"json", "```json\n{\"b\": [1, 2.0], \"a\": null}\n```", R"({"a":null,"b":[1,2]})", true},
      {"json", R"({"a": "1"})", R"({"a": 1})", false},
      {"json", R"({"a": 1} and more)", R"({"a": 1})", false},
      {"gsm8k", "She earns 9 * 2 = $18.\n#### 18", "9*2=18\n#### 18", true},
      {"gsm8k", "#### 18\nThen 3 more", "#### 18", true},
      {"gsm8k", "The total is $1,200.00.", "#### 1200", true},
      {"gsm8k", "so \\boxed{72} clips in 2 months", "72", true},
      {"gsm8k", "It falls to -5", "#### 5", false},
      {"gsm8k", "That is 12-5", "#### 5", true},
      {"gsm8k", "Take 1,2,3", "3", true},
      {"gsm8k", "It is .5", "0.5", true},
      {"gsm8k", "18, or rather 19", "18", false},
      {"gsm8k", "I do not know", "0", false},
      {"gsm8k_strict", "#### 3\nNo: #### -1,200 #### none", "-1200", true},
      {"gsm8k_strict", "#### 18", "9*2=18\n#### 18", true},
      {"gsm8k_strict", "#### 18.", "18", false},
      {"gsm8k_strict", "It is 18", "18", false},
      {"math", "so $\\boxed{\\dfrac{1}{2}}$.", "\\frac12", true},
      {"math", "\\boxed{0.5}", "Hence \\boxed{\\frac{1}{2}}", true},
      {"math", "\\boxed{-\\frac{10}{4}}", "-5/2", true},
      {"math", "\\boxed{\\frac{1}{23}}", "\\frac{12}{3}", false},
      {"math", "\\boxed{\\left( 3, \\sqrt{2} \\right)}", "(3,\\sqrt2)", true},
      {"math", "The answer is x = 90^\\circ.", "90", true},
      {"math", "\\boxed{10,\\!000}", "10000", true},
      {"math", "\\boxed{\\text{east}}", "east", true},
      {"math", "\\boxed{2^{10}}", "2^10", false},
      {"math", "\\boxed{0.333}", "\\frac{1}{3}", false},
      {"math", "\\boxed{3", "3", false},
      {"math", "\\boxed{\\frac{1}{\\sqrt{2}}}", "\\frac{\\sqrt{2}}{2}", true},
      {"math", "\\boxed{(x-1)(x + 1)}", "x^2 - 1", true},
      {"math", "\\boxed{1 - x^2}", "-x^{2}+1", true},
      {"math", "\\boxed{\\pi/4 \\cdot r^2}", "\\frac{\\pi r^2}{4}", true},
      {"math", "\\boxed{[-1, \\sqrt{8})}", "[-1,2\\sqrt2)", true},
      {"math", "\\boxed{(-1, \\sqrt{8})}", "[-1,2\\sqrt2)", false},
      {"math", "\\boxed{\\sqrt[3]{-16}}", "-2\\sqrt[3]{2}", true},
      {"math", "\\boxed{\\sqrt{x^2}}", "x", false},
      {"math", "\\boxed{x+y}", "2x", false},
      {"math", "\\boxed{1.41421356}", "\\sqrt2", false},
      {"math", "\\boxed{37 \\times 43}", "1591", false},
      {"math", "\\boxed{2^{100}+1}", "2^{100}", false},
      {"math", "\\boxed{1/0}", "\\sqrt2", false},
      {"math", "\\boxed{2\\frac12}", "\\sqrt1", false},
      {"math", "\\boxed{on}", "no", false},
      {"math", "\\boxed{2 seat}", "2 east", false},
  };
  for (const auto& [preset, answer, reference, right] : cases) {
    const Question question{.references = {reference}};
    EXPECT_EQ(obstacle_to_scoring(preset, question), "") << reference;
    EXPECT_EQ(is_right(preset, answer, question), right) << preset << ": " << answer;
  }
}

TEST(Presets, MathFindsAPolynomialEqualToItsFactorsAndToNoNeighbour) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the cases are meant to repeat
  const auto draw = [&] { return static_cast<int>(random() % 61) - 30; };
  for (int trial = 0; trial < 200; ++trial) {
    const int a = draw(), b = draw(), c = draw();
    const Question question{.references = {fmt::format("(x{:+})({}x{:+})", a, 2 * c + 1, b)}};
    for (const int slip : {0, 1}) {
      const std::string answer = fmt::format("{}x^2{:+}x{:+}", 2 * c + 1, b + a * (2 * c + 1), a * b + slip);
      EXPECT_EQ(is_right("math", answer, question), slip == 0) << answer;
    }
  }
  EXPECT_FALSE(is_right("math", std::string(100000, '(') + "x", {.references = {"x"}}));
}

TEST(Presets, RefuseAReferenceThatNoAnswerCouldMeet) {
  EXPECT_NE(obstacle_to_scoring("exact", {}), "");
  EXPECT_NE(obstacle_to_scoring("contains", {.references = {" "}}), "");
  EXPECT_NE(obstacle_to_scoring("json", {.references = {"{broken"}}), "");
  EXPECT_NE(obstacle_to_scoring("gsm8k", {.references = {"many"}}), "");
  const auto from = [](const char* source) {
    return Question{.record = {{"data_source", source}}, .references = {"7"}};
  };
  std::string late = "#### 7";
  for (int count = 0; count < 294; ++count) late += "é";
  EXPECT_TRUE(is_right("data_source", late, from("openai/gsm8k")));
  EXPECT_FALSE(is_right("data_source", late + "é", from("openai/gsm8k")));
  EXPECT_TRUE(is_right("data_source", "\\boxed{7}", from("numina_cn_k12")));
  EXPECT_NE(obstacle_to_scoring("data_source", from("codeforces")), "");
  EXPECT_TRUE(is_right("json", "[1]", {}));
  EXPECT_FALSE(is_right("json", "[1", {}));
}

// Newcombe (1998) gives Wilson's interval for 81 of 263 and for 0 of 20.
TEST(Estimates, HaveTheIntervalsOfTheLiterature) {
  std::vector<double> verdicts(263);
  std::fill_n(verdicts.begin(), 81, 1);
  EXPECT_NEAR(estimate_mean(verdicts).low, 0.2553, 1e-4);
  EXPECT_NEAR(estimate_mean(verdicts).high, 0.3662, 1e-4);
  const std::vector<double> zeros(20);
  EXPECT_NEAR(estimate_mean(zeros).high, 0.1611, 1e-4);
  // Student's sleep data, whose interval is 0.70 to 2.46.
  const Estimate gain =
      estimate_difference(std::vector{1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4},
                          std::vector{0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0});
  EXPECT_NEAR(gain.low, 0.7001, 1e-3);
  EXPECT_NEAR(gain.high, 2.4599, 1e-3);
  EXPECT_GT(estimate_difference(zeros, zeros).high, 0.05);
}

}  // namespace
}  // namespace braise
