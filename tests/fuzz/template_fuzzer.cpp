// The input is a chat template. If it parses, it renders a chat with tools and locates the answers.

#include "base/strings.h"
#include "fuzz.h"
#include "text/chat/chat_rows.h"
#include "text/text_model.h"

namespace braise {
namespace {

void read_template(std::string_view source) {
  static const Json chat = Json::parse(R"({
    "tools": [{"function": {"name": "add", "parameters": {"a": [1, 2.5, null, true]}}}],
    "messages": [
      {"role": "system", "content": " Be brief.\n"},
      {"role": "user", "content": "Héllo </s> 🙂"},
      {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 1}}}]},
      {"role": "tool", "content": "3"},
      {"role": "assistant", "content": "<think>é</think> Three."}]})");
  static const TextModel bytes("bytes");
  const ChatFormat format(jinja::Template(source, "template"), {{{"eos_token", "</s>"}}}, bytes.tokenizer(),
                          bytes.stop_ids());
  for (const auto& [text, answers, thinks] : chat_rows(format, {chat["messages"], chat["tools"]})) {
    require(text.origins.size() == text.size() && find_invalid_utf8(text.bytes) == std::string::npos);
    size_t covered = 0;
    for (const ByteRange& answer : answers) {
      require(covered <= answer.begin && answer.begin <= answer.end && answer.end <= text.size());
      require(find_invalid_utf8(text.bytes.substr(answer.begin, answer.end - answer.begin)) ==
              std::string::npos);
      covered = answer.end;
    }
  }
}

}  // namespace
}  // namespace braise

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return braise::fuzz(data, size, braise::read_template);
}
