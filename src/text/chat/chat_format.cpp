// Learns about a template by rendering small chats with it, once.
#include "text/chat/chat_format.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace braise {
namespace {

constexpr size_t kNoPlace = std::string::npos;

// The names under which released templates read an answer's reasoning.
constexpr std::array kReasoningNames = {"reasoning_content", "reasoning", "thinking"};

const Json& thinking_switches() {
  static const Json switches = {{"enable_thinking", true}, {"thinking", true}, {"thinking_mode", "thinking"}};
  return switches;
}

Json sample_message(const char* role, const char* content) {
  return {{"role", role}, {"content", content}};
}

Json sample_exchange() {
  return Json::array({sample_message("user", "Question"), sample_message("assistant", "Answer")});
}

Json sample_tools() {
  return Json::parse(R"([{"type": "function", "function": {"name": "look_up", "description": "Looks up.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}},
    "required": ["word"]}}}])");
}

// Mistral's templates insist on ids of nine letters and digits.
Json sample_call(size_t calls, const Json& arguments = {{"word", "Value"}}) {
  Json messages = sample_exchange();
  messages[1]["content"] = "";
  messages[1]["tool_calls"] = Json(calls, {{"id", "call12345"},
                                           {"type", "function"},
                                           {"function", {{"name", "look_up"}, {"arguments", arguments}}}});
  return messages;
}

Json sample_result() {
  return {{"role", "tool"}, {"name", "look_up"}, {"tool_call_id", "call12345"}, {"content", "Result"}};
}

}  // namespace

// A rendering of a sample chat, whose second message is the assistant's.
struct ChatFormat::Sample {
  MarkedText text;

  size_t find(size_t message, Part part) const { return text.origins.find(origin_of(message, part)); }
  bool has(size_t message, Part part) const { return find(message, part) != kNoPlace; }
  std::string markup_before(size_t end) const {
    const size_t begin = start_of_markup(text, end);
    return text.bytes.substr(begin, end - begin);
  }
  std::string ending() const { return markup_before(text.size()); }
};

ChatFormat::ChatFormat(jinja::Template chat_template, ChatGlobals globals, const Tokenizer& tokenizer,
                       std::vector<int32_t> stops)
    : template_(std::move(chat_template)),
      globals_(std::move(globals)),
      tokenizer_(tokenizer),
      stops_(std::move(stops)) {
  const std::optional<int32_t> end = stops_.empty() ? std::nullopt : std::optional(stops_.front());
  find_content_style();
  const Json question = Json::array({sample_exchange()[0]});
  find_header("user", question, nullptr);
  const bool writes_calls = find_call_style();
  answer_terminator_ = find_terminator(sample_exchange(), question[0], nullptr, learn_about_reasoning());
  if (!answer_terminator_) answer_terminator_ = end;
  if (writes_calls) {
    Json answered = sample_call(1);
    answered.push_back(sample_result());
    find_header("tool", answered, sample_tools());
    // What stands between two calls closes one call, and must not stop generation.
    const std::optional<Sample> two = try_sample(sample_call(2), sample_tools());
    const size_t second = two ? two->text.bytes.rfind("look_up") : kNoPlace;
    const bool has_both = second != kNoPlace && two->find(1, Part::kArguments) < second;
    call_terminator_ = find_terminator(sample_call(1), sample_result(), sample_tools(),
                                       has_both ? two->markup_before(second) : "");
  }
}

jinja::Rendering ChatFormat::render(const ChatInput& input, size_t count, bool add_generation_prompt,
                                    bool thinks) const {
  const auto read_input = [&] {
    jinja::Variables variables = input.variables(count);
    variables.emplace_back("add_generation_prompt", jinja::boolean(add_generation_prompt));
    const auto add = [&](const Json& object) {
      for (const auto& [name, value] : object.get_ref<const Json::object_t&>())
        variables.emplace_back(name, jinja::from_json(value, kFromTemplate));
    };
    add(globals_.variables);
    if (thinks) add(thinking_switches());
    variables.emplace_back("documents", jinja::none());
    return variables;
  };
  return template_.render(read_input, globals_.date);
}

std::optional<ChatFormat::Sample> ChatFormat::try_sample(const Json& messages, const Json& tools, bool prompt,
                                                         bool thinks) const {
  const Chat chat{messages, tools};
  return unless_refused([&] { return Sample{render({chat, style_}, messages.size(), prompt, thinks).text}; });
}

void ChatFormat::find_content_style() {
  for (const bool in_parts : {false, true}) {
    for (const bool lists_tools : {false, true}) {
      style_ = {.content_in_parts = in_parts, .tools_always_list = lists_tools};
      const std::optional<Sample> sample = try_sample(sample_exchange());
      if (sample && sample->has(0, Part::kContent) && sample->has(1, Part::kContent)) return;
    }
  }
  style_ = {};
  render({Chat{sample_exchange()}, style_}, 2, false);  // It may have a reason of its own.
  refuse("{}: the template leaves out the text of a question or its answer", template_.origin());
}

// False if the template writes no tool calls.
bool ChatFormat::find_call_style() {
  const std::string spelled = R"({"word":"Value"})";
  for (const bool null_content : {false, true}) {
    style_.null_beside_calls = null_content;
    const std::optional<Sample> of_object = try_sample(sample_call(1), sample_tools());
    const std::optional<Sample> of_text = try_sample(sample_call(1, spelled), sample_tools());
    const bool takes_object = of_object && of_object->text.bytes.find("Value") != kNoPlace;
    // A template that expects an object would quote the text.
    const bool takes_text = of_text && of_text->text.bytes.find(spelled) != kNoPlace;
    if (!takes_object && !takes_text) continue;
    style_.takes_object_arguments = takes_object;
    style_.takes_text_arguments = takes_text;
    return true;
  }
  style_.null_beside_calls = false;
  return false;
}

// A sample whose reasoning got through, in a field or else in the content.
std::optional<ChatFormat::Sample> ChatFormat::find_reasoning_style(bool thinks) {
  const auto shown = [&](Json messages, const char* field, const char* text) {
    messages[1][field] = text;
    const Json tools = messages[1].contains("tool_calls") ? sample_tools() : Json();
    std::optional<Sample> sample = try_sample(messages, tools, false, thinks);
    return sample && sample->has(1, Part::kReasoning) ? sample : std::nullopt;
  };
  style_.reasoning_field.clear();
  std::optional<Sample> in_content = shown(sample_exchange(), "content", "<think>Reason</think>Answer");
  for (const Json& messages : {sample_exchange(), sample_call(1)}) {
    for (const char* name : kReasoningNames) {
      if (!template_.mentions_field(name)) continue;
      style_.reasoning_field = name;
      std::optional<Sample> in_field = shown(messages, kReasoningField, "Reason");
      if (!in_field) continue;
      // A template that reads only the field would put an empty thought before the content's. One with marks
      // of its own would pass the tags on as text.
      style_.keeps_inline_reasoning =
          in_content && knows_think_tags() &&
          in_content->markup_before(in_content->find(1, Part::kReasoning)).find(kThinkClose) == kNoPlace;
      return in_field;
    }
  }
  style_.reasoning_field.clear();
  style_.reasoning_in_part = !knows_think_tags() && template_.mentions_field("thinking");
  if (std::optional<Sample> in_part =
          style_.reasoning_in_part ? shown(sample_exchange(), kReasoningField, "Reason") : std::nullopt)
    return in_part;
  style_.reasoning_in_part = false;
  return in_content;
}

// What precedes a plain answer in a chat that has reasoning. Some write an empty thought only with the
// switches off.
std::optional<std::string> ChatFormat::header_beside_reasoning() const {
  const AnswerHeader* header = header_after("user");
  if (header == nullptr) return std::nullopt;
  const std::optional<Sample> plain = try_sample(sample_exchange(), nullptr, false, asks_for_thought_);
  if (!asks_for_thought_ || !plain || !plain->has(1, Part::kContent)) return header->in_history;
  return plain->markup_before(plain->find(1, Part::kContent));
}

// They are what the reasoning adds to the template's text before a call.
void ChatFormat::find_own_marks(const Sample& with_reasoning) {
  const std::optional<Sample> without = try_sample(sample_call(1), sample_tools(), false, asks_for_thought_);
  if (!without || !without->has(1, Part::kCallName) || !with_reasoning.has(1, Part::kCallName)) return;
  const std::string usual = without->markup_before(without->find(1, Part::kCallName));
  const std::string before = with_reasoning.markup_before(with_reasoning.find(1, Part::kReasoning));
  const std::string after = with_reasoning.markup_before(with_reasoning.find(1, Part::kCallName));
  const std::optional<std::string> header = header_beside_reasoning();
  if (!header || !usual.starts_with(*header) || !before.starts_with(*header)) return;
  const std::string call = usual.substr(header->size());
  if (after.ends_with(call))
    own_marks_ = {before.substr(header->size()), after.substr(0, after.size() - call.size())};
}

// They are what follows the start that all answers have.
void ChatFormat::find_answer_marks(const Sample& with_reasoning) {
  const AnswerHeader* header = header_after("user");
  const std::optional<std::string> plain = header_beside_reasoning();
  if (!plain || knows_think_tags()) return;
  const std::string& start = std::ranges::min(header->in_prompt, *plain, {}, &std::string::size);
  const std::string before = with_reasoning.markup_before(with_reasoning.find(1, Part::kReasoning));
  if (!before.starts_with(start) || !plain->starts_with(start)) return;
  const ThoughtMarks thought = own_marks_.value_or(ThoughtMarks{before.substr(start.size()), thought_end_});
  answer_marks_ = {{trimmed(thought.open), kThinkOpen},
                   {trimmed(thought.close), kThinkClose},
                   {trimmed(plain->substr(start.size())), ""}};
  // Plain words may also be the answer's own.
  std::erase_if(answer_marks_,
                [&](const AnswerMark& mark) { return !tokenizer_.find_spelling(mark.written, 0); });
}

// Returns what stands between an answer's reasoning and its text.
std::string ChatFormat::learn_about_reasoning() {
  const auto before_question = [&](bool thinks) {
    const std::optional<Sample> prompt =
        try_sample(Json::array({sample_exchange()[0]}), nullptr, true, thinks);
    return prompt ? prompt->text.bytes.substr(0, prompt->find(0, Part::kContent)) : "";
  };
  const auto closes = [&](bool thinks) {
    const Json question = Json::array({sample_exchange()[0]});
    return closes_thought(try_sample(question, nullptr, true, thinks).value_or(Sample()).text.bytes);
  };
  asks_for_thought_ = before_question(true) != before_question(false) || (closes(false) && !closes(true));
  // A template may write reasoning otherwise with its switches on, so the sample is rendered as chats will
  // be.
  std::optional<Sample> sample = find_reasoning_style(asks_for_thought_);
  if (!sample && !asks_for_thought_) {
    sample = find_reasoning_style(true);
    must_switch_ = sample.has_value();
  }
  if (sample && sample->has(1, Part::kContent)) {
    thought_end_ = sample->markup_before(sample->find(1, Part::kContent));
    find_answer_marks(*sample);
    return thought_end_;
  }
  if (sample) find_own_marks(*sample);
  if (sample && own_marks_) find_answer_marks(*sample);
  must_switch_ = must_switch_ || (closes(false) && !closes(true));
  return "";
}

Json ChatFormat::switches_to_think() const {
  Json read = Json::object();
  for (const auto& [name, value] : thinking_switches().items()) {
    if (template_.mentions(name)) read[name] = value;
  }
  return read;
}

bool ChatFormat::adds_empty_thought(std::string_view prompt) const {
  const std::string end = trimmed(thought_end_);
  const AnswerHeader* header = header_after("user");
  return !knows_think_tags() && !end.empty() && trimmed(prompt).ends_with(end) && header != nullptr &&
         !trimmed(header->in_history).ends_with(end);
}

bool ChatFormat::closes_thought(std::string_view prompt) const {
  const std::string mark = own_marks_ ? trimmed(own_marks_->close) : std::string(kThinkClose);
  return !mark.empty() && trimmed(prompt).ends_with(mark);
}

void ChatFormat::find_header(const std::string& role, Json messages, const Json& tools) {
  const std::optional<Sample> bare = try_sample(messages, tools);
  const std::optional<Sample> prompt = try_sample(messages, tools, true);
  messages.push_back(sample_exchange()[1]);
  const std::optional<Sample> whole = try_sample(messages, tools);
  if (!prompt || !whole || !whole->has(messages.size() - 1, Part::kContent)) return;
  AnswerHeader& header = headers_[role];
  // A space before the answer belongs to its first token.
  header.in_history = whole->markup_before(whole->find(messages.size() - 1, Part::kContent));
  header.in_history.erase(header.in_history.find_last_not_of(' ') + 1);
  header.in_prompt = prompt->ending();
  if (role == "user" && bare) {
    const std::string before = bare->ending();
    const std::string added(std::ranges::mismatch(header.in_prompt, before).in1, header.in_prompt.end());
    opening_ = added.empty() ? header.in_history : added;
    opening_ = trimmed(opening_.substr(0, std::min(opening_.find(kThinkOpen), opening_.find(kThinkClose))));
  }
  if (!template_.mentions("add_generation_prompt") && !header.in_history.ends_with(trimmed(header.in_prompt)))
    header.in_prompt = header.in_history;
}

// The special tokens, and any others that stop generation.
std::vector<int32_t> ChatFormat::tokens_in(std::string_view text) const {
  std::vector<int32_t> ids;
  for (auto match = tokenizer_.find_spelling(text, 0); match;
       match = tokenizer_.find_spelling(text, match->range.end)) {
    if (tokenizer_.is_special(match->id) || is_stop(match->id)) ids.push_back(match->id);
  }
  return ids;
}

// Finds the token that ends the last of `messages`, and adds it to the stops. Tokens in `inner` cannot be it.
std::optional<int32_t> ChatFormat::find_terminator(const Json& messages, const Json& next, const Json& tools,
                                                   std::string_view inner) {
  const bool of_call = messages[1].contains("tool_calls");
  Json longer = messages;
  longer.push_back(next);
  const std::string ending = try_sample(messages, tools).value_or(Sample()).ending();
  std::string bridge;  // From the message's last byte to the first of the next, or of an echo of its call.
  if (const std::optional<Sample> followed = try_sample(longer, tools)) {
    const std::u16string& origins = followed->text.origins;
    const size_t last = origins.rfind(origin_of(1, of_call ? Part::kArguments : Part::kContent));
    if (last != kNoPlace)
      bridge = followed->text.bytes.substr(last + 1, followed->find(2, Part::kContent) - last - 1);
  }
  const std::vector<int32_t> in_bridge = tokens_in(bridge);
  std::vector<int32_t> own = tokens_in(ending);
  const auto add_stop = [&](int32_t id) {
    if (!is_stop(id)) stops_.push_back(id);
    return id;
  };
  // An end token that follows only the last turn may end the whole chat, as Phi-3's does.
  for (const int32_t id : own) {
    if (is_stop(id) && (of_call || std::ranges::count(in_bridge, id) > 0)) return id;
  }
  // GLM's turns have no ending of their own, and the next turn's first token stops the model.
  const auto known = std::ranges::find_if(in_bridge, [&](int32_t id) { return is_stop(id); });
  if (known != in_bridge.end() && (own.empty() || of_call)) return *known;

  // Some templates end every chat with the assistant's header, whose first token ends the user's turn.
  std::vector<int32_t> unfit =
      header_after("user") != nullptr ? tokens_in(header_after("user")->in_prompt) : std::vector<int32_t>();
  if (!unfit.empty()) std::erase(unfit, int32_t{unfit.front()});
  std::ranges::copy(tokens_in(inner), std::back_inserter(unfit));
  const auto is_unfit = [&](int32_t id) { return std::ranges::count(unfit, id) > 0; };
  const auto shared = std::ranges::mismatch(own, in_bridge).in1;
  const bool last_differs = !of_call && shared == own.begin() && !own.empty();
  if (!of_call && !last_differs) own.erase(shared, own.end());
  std::erase_if(own, is_unfit);
  // OLMo's last answer ends with another token than its earlier ones.
  if (const auto earlier = leading_token(bridge); last_differs && earlier && !is_unfit(*earlier))
    add_stop(*earlier);
  if (!own.empty()) return add_stop(last_differs ? own.front() : own.back());
  const auto next_turn = leading_token(std::string(std::ranges::mismatch(bridge, ending).in1, bridge.end()));
  return next_turn ? std::optional(add_stop(*next_turn)) : std::nullopt;
}

std::optional<int32_t> ChatFormat::leading_token(std::string_view text) const {
  const std::vector<int32_t> ids = tokens_in(text);
  if (ids.empty() || !trimmed(text).starts_with(tokenizer_.token(ids.front()))) return std::nullopt;
  return ids.front();
}

const AnswerHeader* ChatFormat::header_after(const std::string& role) const {
  const auto found = headers_.find(role);
  return found == headers_.end() ? nullptr : &found->second;
}

std::optional<Tokenizer::Match> ChatFormat::find_stop(const MarkedText& text, ByteRange within) const {
  const std::string_view bytes = std::string_view(text.bytes).substr(0, within.end);
  for (auto match = tokenizer_.find_spelling(bytes, within.begin); match;
       match = tokenizer_.find_spelling(bytes, match->range.end)) {
    if (is_stop(match->id)) return match;
  }
  return std::nullopt;
}

std::string_view ChatFormat::terminator(bool of_call) const {
  const std::optional<int32_t> id = of_call && call_terminator_ ? call_terminator_ : answer_terminator_;
  return id ? tokenizer_.token(*id) : "";
}

}  // namespace braise
