// Asks a saved model one thing at a time, and gives its answers as they come.
#pragma once

#include "agent/answers/answering.h"
#include "agent/engine.h"
#include "runs/saved_model.h"

namespace braise {

// A saved model with its tokenizer, and the way in which it expects to be asked.
struct Respondent {
  // `chat` unset: if there is a template, unless the model is known to have been trained without it.
  Respondent(const SavedModel& model, std::optional<bool> chat, const std::optional<std::string>& system);

  Job job;
  std::unique_ptr<const TextModel> tokenizer;
  PromptStyle style;
};

// A user's turn of this text, with the images first. Refuses an image that cannot be read.
Question question_of(const std::string& text, const std::vector<std::string>& image_paths,
                     const Respondent& model, const Json& earlier_turns = Json::array());

// A model that has learned plain answers may first close a thought with nothing in it, which a reader need
// not see. Of a text that may go on, this is "" until it is clear whether it starts so.
std::string_view without_empty_thought(std::string_view text, bool is_whole);

// The engine stays loaded from one question to the next.
class Conversation {
 public:
  Conversation(const Respondent& model, const AnswerSettings& settings);

  // `on_text` gets the text in whole characters, without an empty thought.
  Answer ask(const Question& question, const std::function<void(const std::string&)>& on_text);

  // Between two questions: watches the engine and signals for a moment.
  void idle() { engine_.watch(std::chrono::milliseconds(1)); }

 private:
  const Respondent& model_;
  AnswerSettings settings_;
  int64_t turn_ = 0;
  std::string unsent_;
  std::function<void(const Json&)> on_event_;
  EngineSession engine_;
};

}  // namespace braise
