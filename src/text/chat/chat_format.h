// A chat template, with what sample chats reveal about it: the form that it takes, its headers and its stops.
#pragma once

#include <ctime>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_input.h"
#include "text/tokenizer.h"

namespace braise {

// What a template sees besides the chat.
struct ChatGlobals {
  Json variables = Json::object();  // bos_token and the other named tokens, and chat_template_kwargs.
  std::tm date{};
};

// What a template writes between a message's text and the answer to it.
struct AnswerHeader {
  std::string in_prompt;   // When the model is to answer.
  std::string in_history;  // Before a plain answer that is there already.
};

// What stands before and after an answer's reasoning.
struct ThoughtMarks {
  std::string open, close;
};

// What a model writes in a template's own marks, and how that reads in an answer's text.
struct AnswerMark {
  std::string written;
  std::string_view shown;
};

// The const methods are thread-safe.
class ChatFormat {
 public:
  // `stops` are the ids at which the model's own settings end generation, the end token first. Refuses a
  // template that cannot render a question and its answer. `tokenizer` must outlive it.
  ChatFormat(jinja::Template chat_template, ChatGlobals globals, const Tokenizer& tokenizer,
             std::vector<int32_t> stops);

  // Renders the first `count` messages. With `thinks`, the template's switches for reasoning are on, unless
  // the user has set them.
  jinja::Rendering render(const ChatInput& input, size_t count, bool add_generation_prompt,
                          bool thinks = false) const;

  const jinja::Template& source() const { return template_; }
  const ChatStyle& style() const { return style_; }
  // Null if sample chats did not show what follows this role.
  const AnswerHeader* header_after(const std::string& role) const;
  // What opens an answer, without any thought or outer white space. May be empty.
  const std::string& opening() const { return opening_; }

  // The given stops, and the tokens with which the template ends an answer or a tool call.
  const std::vector<int32_t>& stops() const { return stops_; }
  std::optional<Tokenizer::Match> find_stop(const MarkedText& text, ByteRange within) const;
  // What to write where the template leaves its last message open. Empty if no token can end it.
  std::string_view terminator(bool of_call) const;

  bool knows_think_tags() const { return template_.source().find("think>") != std::string::npos; }
  // Whether an answer's reasoning has a place only with the switches on.
  bool must_switch_to_think() const { return must_switch_; }
  // Whether the switches change what comes before the question, or keep the prompt from closing the thought.
  // Reasoning without them would teach the model to think when it is not asked to.
  bool asks_for_thought() const { return asks_for_thought_; }
  // Those of the switches that the template reads, each with the value that turns it on.
  Json switches_to_think() const;
  // Whether a prompt ends with an empty thought in marks of the template's own, which a plain answer in the
  // history lacks.
  bool adds_empty_thought(std::string_view prompt) const;
  // Set if the template writes reasoning, but only before a tool call.
  const std::optional<ThoughtMarks>& own_marks() const { return own_marks_; }
  // Empty if it has no marks for reasoning but <think> tags.
  const std::vector<AnswerMark>& answer_marks() const { return answer_marks_; }
  // Whether a generation prompt has closed a thought for the model.
  bool closes_thought(std::string_view prompt) const;

 private:
  struct Sample;

  std::optional<Sample> try_sample(const Json& messages, const Json& tools = nullptr, bool prompt = false,
                                   bool thinks = false) const;
  void find_content_style();
  bool find_call_style();
  std::optional<Sample> find_reasoning_style(bool thinks);
  std::optional<std::string> header_beside_reasoning() const;
  void find_own_marks(const Sample& with_reasoning);
  void find_answer_marks(const Sample& with_reasoning);
  std::string learn_about_reasoning();
  void find_header(const std::string& role, Json messages, const Json& tools);
  std::optional<int32_t> find_terminator(const Json& messages, const Json& next, const Json& tools,
                                         std::string_view inner);
  std::vector<int32_t> tokens_in(std::string_view text) const;
  std::optional<int32_t> leading_token(std::string_view text) const;
  bool is_stop(int32_t id) const { return std::ranges::count(stops_, id) > 0; }

  jinja::Template template_;
  ChatGlobals globals_;
  const Tokenizer& tokenizer_;
  ChatStyle style_;
  std::map<std::string, AnswerHeader> headers_;
  std::string opening_;
  std::vector<int32_t> stops_;
  std::optional<int32_t> answer_terminator_, call_terminator_;
  bool must_switch_ = false;
  bool asks_for_thought_ = false;
  std::string thought_end_;  // What stands between an answer's reasoning and its text.
  std::optional<ThoughtMarks> own_marks_;
  std::vector<AnswerMark> answer_marks_;
};

// Where the template's own bytes that end at `end` begin.
inline size_t start_of_markup(const MarkedText& text, size_t end) {
  return Origins(text.origins).substr(0, end).find_last_not_of(kFromTemplate) + 1;
}

}  // namespace braise
