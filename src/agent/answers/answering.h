// Has an engine answer a list of questions. It only makes requests and takes events, so it serves an engine
// that is training as well as one that was started for it.
#pragma once

#include <span>

#include "base/folders.h"
#include "data/questions/question.h"

namespace braise {

struct AnswerSettings {
  int64_t samples = 1;
  int64_t max_new_tokens = 256;
  double temperature = 0.8;  // 0: greedy
  int64_t top_k = 0;         // 0: no limit
  double top_p = 1;
  int64_t seed = 0;
  int64_t batch_size = 0;  // 0: the engine's choice.

  // A request of docs/engine.md, without its prompts.
  Json request(const TextModel& tokenizer) const;
};

struct Answer {
  std::vector<int32_t> ids;
  std::string text;  // Valid UTF-8.
  std::string
      reason;  // "stop", "length", or for the likeliest of the choices "choice". Empty until it has come.
  std::optional<double> reward;
};

class Answering {
 public:
  using OnAnswer = std::function<void(const Question&, Answer&)>;

  // The questions and the tokenizer must outlive it. Those with choices get one answer each.
  Answering(std::span<const Question> questions, const TextModel& tokenizer, const AnswerSettings& settings,
            OnAnswer on_answer = {});

  // A line for the engine, or "" while it is busy and once all is asked.
  std::string next_request();
  void on_event(const Json& event);

  bool is_done() const { return asked_ == questions_.size() && !is_waiting_; }
  int64_t answered() const { return answered_; }
  // Each question's samples in turn. They never move.
  const std::vector<Answer>& answers() const { return answers_; }
  // The mean of each question's samples, which must all have a reward.
  std::vector<double> rewards() const;

 private:
  Json prompt_of(size_t index);
  void deliver(size_t index, std::vector<int32_t> ids, std::string text, std::string reason);

  std::span<const Question> questions_;
  const TextModel& tokenizer_;
  AnswerSettings settings_;
  OnAnswer on_answer_;
  std::vector<Answer> answers_;
  size_t first_ = 0, asked_ = 0;  // The questions of the last request.
  bool is_waiting_ = false;
  int64_t answered_ = 0;
  std::optional<ScratchFolder> images_;
};

}  // namespace braise
