// Locates each answer by the origins of the rendered bytes, and checks that nothing of the chat is lost.
#include "text/chat/chat_rows.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/strings.h"

namespace braise {
namespace {

constexpr size_t kAbsent = std::string::npos;

// The end of the bytes from `begin` on that have one origin.
size_t end_of_run(const MarkedText& text, size_t begin) {
  const Origin* at = text.origins.data() + begin;
  const Origin origin = *at;
  return begin +
         (std::find_if(at, text.origins.data() + text.size(), [=](Origin other) { return other != origin; }) -
          at);
}

// A rendering, with the first place of each origin in it.
struct Indexed : jinja::Rendering {
  Indexed(jinja::Rendering rendering, size_t origins)
      : jinja::Rendering(std::move(rendering)), first(origins, kAbsent) {
    for (size_t at = 0; at < text.size(); at = end_of_run(text, at))
      first[text.origins[at]] = std::min(first[text.origins[at]], at);
  }

  size_t first_of(size_t message) const {
    const auto parts = first.begin() + origin_of(message, Part::kContent);
    return *std::min_element(parts, parts + kPartsInMessage);
  }

  size_t tail_start() const { return start_of_markup(text, text.size()); }
  std::string_view tail() const { return std::string_view(text.bytes).substr(tail_start()); }

  std::vector<size_t> first;
};

struct HeaderMatch {
  size_t length;
  bool agrees;  // One of the two ended before they differed.
};

// How much of `markup` is the `header`. A template may space the two differently.
HeaderMatch match_header(std::string_view markup, std::string_view header) {
  const auto is_gap = [](char byte) { return byte == ' ' || byte == '\n'; };
  size_t matched = 0;
  for (size_t at = 0, wanted = 0; at < markup.size() && wanted < header.size();) {
    if (markup[at] == header[wanted]) {
      matched = ++at;
      ++wanted;
    } else if (is_gap(header[wanted])) {
      ++wanted;
    } else if (is_gap(markup[at])) {
      ++at;
    } else {
      // Two tags, such as <think> and </think>, share their first bytes by chance.
      const size_t bracket = markup.substr(0, matched).find_last_of("<>");
      if (bracket != kAbsent && markup[bracket] == '<') matched = bracket;
      while (!starts_character(markup, matched)) --matched;
      return {matched, false};
    }
  }
  return {matched, true};
}

// An answer in a rendering.
struct Located {
  ByteRange range;  // From after the header to the stop token's end, or as far as the turn goes.
  bool stops = false;
  std::optional<Part> lost;  // Reasoning only if nothing else is.
};

class ChatLabeller {
 public:
  ChatLabeller(const ChatFormat& format, const Chat& chat) : format_(format), input_(chat, format.style()) {
    for (size_t message = 0; message < input_.size(); ++message) {
      if (!input_.is_learned(message)) continue;
      answers_.push_back(message);
      if (input_.size_of(message, Part::kReasoning) == 0) continue;
      has_reasoning_ = true;
      if (format.style().reasoning_field.empty() && !format.style().reasoning_in_part &&
          !format.knows_think_tags() && !input_.has_inline_reasoning(message))
        refuse_loss(message, Part::kReasoning);
    }
    check_variables();
  }

  std::vector<ChatRow> rows() {
    std::vector<ChatRow> rows;
    const auto fits_one_row = [&] {
      Indexed whole = render(input_.size(), false);
      std::optional<std::vector<ByteRange>> ranges = locate_all(whole);
      if (ranges) rows.push_back({std::move(whole.text), std::move(*ranges)});
      return ranges.has_value();
    };
    thinks_ = has_reasoning_ && format_.asks_for_thought();
    if (fits_one_row()) return rows;
    if (!thinks_ && has_reasoning_ && format_.must_switch_to_think()) {
      thinks_ = true;
      if (fits_one_row()) return rows;
    }
    size_t bytes = 0;
    for (size_t index = answers_.size(); index-- > 0;) {
      ChatRow row = row_of(index);
      const std::string_view taught = std::string_view(row.text.bytes).substr(0, row.answers[0].end);
      if (!rows.empty() && rows.back().text.bytes.starts_with(taught)) {
        rows.back().answers.insert(rows.back().answers.begin(), row.answers[0]);
        continue;
      }
      bytes += rows.emplace_back(std::move(row)).text.size();
      if (bytes > jinja::kMaxTextBytes) {
        refuse("its answers each need a row of their own, and those pass the limit of {} MiB; split the chat",
               jinja::kMaxTextBytes >> 20);
      }
    }
    std::ranges::reverse(rows);
    return rows;
  }

  bool thinks() const { return thinks_; }

 private:
  Indexed render(size_t count, bool prompt) const {
    return {format_.render(input_, count, prompt, thinks_), input_.origin_count()};
  }

  // Many templates cannot render a chat without messages.
  Indexed prompt_for(size_t message) const {
    if (message > 0) return render(message, true);
    return unless_refused([&] { return render(0, true); }).value_or(Indexed({}, input_.origin_count()));
  }

  [[noreturn]] void refuse_loss(const std::string& what, std::string_view advice) const {
    refuse("the chat template ({}) leaves out {}. {}, or set model.data.chat_template to one that writes it",
           format_.source().origin(), what, advice);
  }

  [[noreturn]] void refuse_loss(size_t message, Part part) const {
    const auto of_message = [&](const char* what) {
      return fmt::format("{} of message {}", what, message + 1);
    };
    if (part == Part::kReasoning) {
      refuse_loss(
          of_message("the reasoning (`reasoning_content`, `reasoning`, `thinking` or `cot`)"),
          input_.has_inline_reasoning(message) || format_.knows_think_tags() || format_.asks_for_thought()
              ? "Turn thinking on in chat_template_kwargs"
              : "Write it into `content`, list its field in model.data.ignored_fields");
    }
    if (part != Part::kContent) refuse_loss(of_message("all or some of `tool_calls`"), "Remove that field");
    if (input_.role(message) == "assistant")
      refuse_loss(of_message("all or some of the `content`"), "Remove that text");
    refuse_loss(fmt::format("message {}, whose role is `{}`", message + 1, input_.role(message)),
                "Move its text into a user's message");
  }

  // A switch that the template lacks changes nothing, but a text would be lost.
  void check_variables() const {
    for (const auto& [name, value] : input_.chat().variables.items()) {
      const bool holds_text = value.is_string() ? !value.get_ref<const std::string&>().empty()
                                                : value.is_structured() && !value.empty();
      if (holds_text && !format_.source().mentions(name))
        refuse_loss(fmt::format("`{}`", name), "List it in model.data.ignored_fields");
    }
  }

  // SmolLM3's template, for one, takes a system message of "/no_think" as a switch, and writes none of it.
  bool is_taken_as_switch(size_t message, size_t answer) const {
    Chat other = input_.chat();
    other.messages[message]["content"] = "Text";
    return format_.render({other, format_.style()}, answer, true, thinks_)
               .text.origins.find(origin_of(message, Part::kContent)) != kAbsent;
  }

  // The origins that are new in the context of answers_[index], and have text.
  std::vector<Origin> new_context(size_t index) const {
    std::vector<Origin> origins;
    for (size_t tool = 0; index == 0 && tool < input_.chat().tools.size(); ++tool)
      origins.push_back(input_.origin_of_tool(tool));
    for (size_t message = index == 0 ? 0 : answers_[index - 1] + 1; message < answers_[index]; ++message) {
      if (input_.size_of(message, Part::kContent) > 0) origins.push_back(origin_of(message, Part::kContent));
    }
    return origins;
  }

  // For an origin that is missing from the prompt of `answer`.
  void excuse_or_refuse(Origin origin, size_t answer) const {
    const size_t message = message_of(origin);
    if (origin >= input_.origin_of_tool(0)) refuse_loss("all or some of `tools`", "Remove that field");
    if (!is_taken_as_switch(message, answer)) refuse_loss(message, Part::kContent);
  }

  // Where the model starts to write, given that the template's bytes before the answer start at `markup`.
  size_t find_begin(const Indexed& in, size_t message, size_t markup, std::string_view prompt_tail) const {
    const size_t end = std::min(in.text.origins.find_first_not_of(kFromTemplate, markup), in.text.size());
    const std::string_view bytes = std::string_view(in.text.bytes).substr(markup, end - markup);
    const HeaderMatch match = match_header(bytes, prompt_tail);
    if (match.agrees && message > 0) return markup + match.length;
    // The prompt and the history differ, as where one opens a thought and the other has closed it.
    if (end == in.first[origin_of(message, Part::kContent)])
      return markup + (bytes.find_last_not_of(' ') + 1);
    const AnswerHeader* header = message > 0 ? format_.header_after(input_.role(message - 1)) : nullptr;
    return markup +
           std::max(match.length, header != nullptr ? match_header(bytes, header->in_history).length : 0);
  }

  // Follows the answer up to the first stop that the template writes, or another message's text.
  Located locate(const jinja::Rendering& in, size_t message, size_t begin) const {
    const MarkedText& text = in.text;
    Located found{{begin, begin}};
    std::array<size_t, kPartsInMessage> seen{};
    for (size_t& at = found.range.end; at < text.size() && !found.stops;) {
      const Origin origin = text.origins[at];
      const size_t end = end_of_run(text, at);
      if (origin != kFromTemplate && message_of(origin) != message) break;
      if (origin != kFromTemplate)
        seen[origin - origin_of(message, Part::kContent)] +=
            visible_bytes(std::string_view(text.bytes).substr(at, end - at));
      const auto stop = origin == kFromTemplate ? format_.find_stop(text, {at, end}) : std::nullopt;
      found.stops = stop.has_value();
      at = stop ? stop->range.end : end;
      // Our ChatML ends a chat with a second stop, for programs that do not know the first.
      const auto second = stop && end == text.size() ? format_.find_stop(text, {at, end}) : std::nullopt;
      if (second && second->range.begin == at && format_.source().mentions("base_end"))
        at = second->range.end;
    }
    for (const Part part : {Part::kReasoning, Part::kContent, Part::kArguments, Part::kCallName}) {
      if (seen[static_cast<size_t>(part)] < input_.size_of(message, part)) found.lost = part;
    }
    // A {% generation %} block may leave out more of the template's text, but none of the assistant's.
    const auto block = std::ranges::upper_bound(in.generations, begin, {}, &ByteRange::end);
    if (block != in.generations.end() && block->begin < found.range.end &&
        start_of_markup(text, block->begin) <= begin)
      found.range.begin = std::max(begin, block->begin);
    return found;
  }

  // Gives an answer that runs to the end of `text` its stop token.
  void terminate(MarkedText& text, size_t message, Located& found) const {
    const std::string_view token = format_.terminator(input_.chat().messages[message].contains("tool_calls"));
    if (token.empty()) {
      refuse(
          "{}: nothing ends an answer, and the tokenizer has no end token; set `eos_token` in its "
          "tokenizer_config.json",
          format_.source().origin());
    }
    text.add(MarkedText(token));
    found.range.end = text.size();
    found.stops = true;
  }

  // The header that sample chats showed, if nothing in this chat can change it.
  const AnswerHeader* usual_header(size_t message) const {
    const bool is_usual = message > 0 && input_.chat().variables.empty() && !thinks_ &&
                          member(input_.chat().messages[message - 1], "content").is_string() &&
                          input_.size_of(message - 1, Part::kContent) > 0;
    return is_usual ? format_.header_after(input_.role(message - 1)) : nullptr;
  }

  // Nothing unless each answer is there whole, after its context and with its stop.
  std::optional<std::vector<ByteRange>> locate_all(Indexed& whole) const {
    std::vector<ByteRange> ranges;
    for (size_t index = 0; index < answers_.size(); ++index) {
      const size_t message = answers_[index];
      const size_t first = whole.first_of(message);
      size_t begin = 0;
      if (const AnswerHeader* header = usual_header(message); header != nullptr && first != kAbsent) {
        if (format_.adds_empty_thought(header->in_prompt)) return std::nullopt;
        begin = find_begin(whole, message, start_of_markup(whole.text, first), header->in_prompt);
      } else {
        const Indexed prompt = prompt_for(message);
        if (format_.adds_empty_thought(prompt.tail())) return std::nullopt;
        const std::string_view context = std::string_view(prompt.text.bytes).substr(0, prompt.tail_start());
        if (first == kAbsent && !whole.text.bytes.starts_with(context)) return std::nullopt;
        begin =
            find_begin(whole, message, first == kAbsent ? context.size() : start_of_markup(whole.text, first),
                       prompt.tail());
      }
      for (const Origin origin : new_context(index)) {
        if (whole.first[origin] < begin) continue;
        if (prompt_for(message).first[origin] != kAbsent) return std::nullopt;
        excuse_or_refuse(origin, message);
      }
      Located found = locate(whole, message, begin);
      if (!found.stops && message + 1 == input_.size() && found.range.end == whole.text.size())
        terminate(whole.text, message, found);
      if (found.lost || !found.stops || (!ranges.empty() && begin < ranges.back().end)) return std::nullopt;
      ranges.push_back(found.range);
    }
    return ranges;
  }

  // The prompt of answers_[index], and that answer as the template writes it when it is the last.
  ChatRow row_of(size_t index) const {
    const size_t message = answers_[index];
    const Indexed prompt = prompt_for(message);
    for (const Origin origin : new_context(index)) {
      if (prompt.first[origin] == kAbsent) excuse_or_refuse(origin, message);
    }
    const Indexed ended = render(message + 1, false);
    const size_t first = std::min(ended.first_of(message), ended.text.size());
    const size_t markup = start_of_markup(ended.text, first);
    const size_t begin = find_begin(ended, message, markup, prompt.tail());
    Located found = locate(ended, message, begin);
    MarkedText text;
    size_t from = markup;  // Where `ended` takes over.
    if (found.lost == Part::kReasoning) {
      text = with_thought(prompt, message);
      const size_t close = std::string_view(ended.text.bytes).substr(0, first).find(kThinkClose, begin);
      from = skip_forward(ended.text.bytes, close == kAbsent ? begin : close + kThinkClose.size());
    } else if (format_.adds_empty_thought(prompt.tail())) {
      if (input_.size_of(message, Part::kReasoning) > 0) refuse_loss(message, Part::kReasoning);
      text = prompt.text;
      from = begin;
    } else {
      text.add(prompt.text, 0, prompt.tail_start());
    }
    const size_t learned_from =
        found.lost == Part::kReasoning ? prompt.text.size() : text.size() + (found.range.begin - from);
    const size_t checked_from = std::min(learned_from, text.size() + (begin - std::min(begin, from)));
    text.add(ended.text, from);
    jinja::Rendering joined{std::move(text)};
    found = locate(joined, message, checked_from);
    if (found.lost) refuse_loss(message, *found.lost);
    if (!found.stops && found.range.end < joined.text.size()) {
      refuse(
          "the chat template ({}) writes other text inside the answer of message {}; set "
          "model.data.chat_template to another",
          format_.source().origin(), message + 1);
    }
    if (!found.stops) terminate(joined.text, message, found);
    return {std::move(joined.text), {{learned_from, found.range.end}}};
  }

  // For a template that strips the reasoning even from the last answer: what the model writes after its
  // prompt.
  MarkedText with_thought(const Indexed& prompt, size_t message) const {
    const std::optional<ThoughtMarks>& marks = format_.own_marks();
    if (format_.closes_thought(prompt.tail()) ||
        !(marks || input_.has_inline_reasoning(message) || format_.knows_think_tags()))
      refuse_loss(message, Part::kReasoning);
    MarkedText text = prompt.text;
    if (marks) {
      if (!prompt.tail().ends_with(marks->open)) text.add(MarkedText(marks->open));
      text.add(input_.reasoning(message));
      text.add(MarkedText(marks->close));
      return text;
    }
    const MarkedText thought = input_.thought(message);
    size_t from = 0;
    if (const size_t start = skip_forward(thought.bytes, 0); trimmed(prompt.tail()).ends_with(kThinkOpen)) {
      if (thought.bytes.substr(start).starts_with(kThinkOpen)) from = start + kThinkOpen.size();
      if (!prompt.tail().ends_with(kThinkOpen)) from = skip_forward(thought.bytes, from);
    }
    text.add(thought, from);
    return text;
  }

  const ChatFormat& format_;
  ChatInput input_;
  std::vector<size_t> answers_;  // The messages that are learned.
  bool has_reasoning_ = false;
  bool thinks_ = false;  // The template's switches for reasoning are on.
};

}  // namespace

std::vector<ChatRow> chat_rows(const ChatFormat& format, const Chat& chat) {
  ChatLabeller labeller(format, chat);
  std::vector<ChatRow> rows = labeller.rows();
  for (ChatRow& row : rows) row.thinks = labeller.thinks();
  return rows;
}

}  // namespace braise
