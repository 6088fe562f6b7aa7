// Lets the Python tests and benchmarks call the text layer. Each line of stdin is a JSON request, and gets
// one line on stdout: {"result": ...}, or {"error": ..., "status": 1 or 2}.

#include <atomic>
#include <chrono>
#include <iostream>
#include <thread>

#include "base/error.h"
#include "hub/hub.h"
#include "text/jinja/template.h"
#include "text/text_model.h"

namespace braise {
namespace {

Json optional_id(std::optional<int32_t> id) {
  return id ? Json(*id) : Json();
}

Json describe(const TextModel& model) {
  return {{"size", model.vocabulary_size()},    {"start", optional_id(model.start_id())},
          {"end", optional_id(model.end_id())}, {"pad", optional_id(model.pad_id())},
          {"stop", model.stop_ids()},           {"prefix", model.prefix_ids()},
          {"chat", model.has_chat_template()},  {"fingerprint", model.fingerprint()}};
}

// New threads each time, so their caches of words start empty.
Json encode_in_threads(const TextModel& model, const std::vector<std::string>& texts, int threads) {
  const auto start = std::chrono::steady_clock::now();
  std::vector<std::vector<int32_t>> ids(texts.size());
  std::atomic<size_t> next = 0;
  std::vector<std::thread> workers(threads);
  for (std::thread& worker : workers) {
    worker = std::thread([&] {
      for (size_t at = next++; at < texts.size(); at = next++) ids[at] = model.encode(texts[at]);
    });
  }
  for (std::thread& worker : workers) worker.join();
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  return {{"seconds", seconds.count()}, {"ids", ids}};
}

Json answer(const Json& request, std::optional<TextModel>& model) {
  const std::string action = request["action"];
  if (action == "find") {
    std::vector<std::string> progress;
    const fs::path folder = find_model(request["name"], request["wanted"], request["token"],
                                       [&](const std::string& line) { progress.push_back(line); });
    return {{"folder", folder.string()}, {"progress", progress}};
  }
  if (action == "render") {
    const jinja::Template chat_template(request["template"].get<std::string>(), "template");
    const auto read_input = [&] {
      return jinja::Variables{{"messages", jinja::from_json(request["messages"], kFromTemplate)},
                              {"tools", jinja::none()},
                              {"add_generation_prompt", jinja::boolean(false)}};
    };
    return chat_template.render(read_input, {}).text.bytes;
  }
  if (action == "open") {
    const TextChanges changes{request.value("chat_template", ""), request.value("kwargs", Json::object()),
                              request.value("added_tokens", std::vector<std::string>())};
    return describe(model.emplace(request["name"].get<std::string>(), changes));
  }
  if (action == "export") return model.value().export_files(request.value("thinks", false));
  if (action == "encode_in_threads")
    return encode_in_threads(model.value(), request["texts"], request["threads"]);
  const Chat chat{request.value("messages", Json()), request.value("tools", Json()),
                  request.value("variables", Json()), request.value("learned", std::vector<bool>())};
  if (action == "prompt") return model.value().encode_prompt(chat);
  Json results = Json::array();
  if (action == "chat") {
    for (const LabelledTokens& row : model.value().encode_chat(chat))
      results.push_back({{"ids", row.ids}, {"learned", row.learned}, {"thinks", row.thinks}});
  } else if (action == "encode") {
    for (const std::string& text : request["texts"].get<std::vector<std::string>>())
      results.push_back(request.value("plain", false) ? model.value().encode_plain(text)
                                                      : model.value().encode(text));
  } else if (action == "decode") {
    for (const Json& ids : request["ids"]) {
      results.push_back(model.value().decode(ids.get<std::vector<int32_t>>(), request["skip_special"]));
    }
  } else {
    fail("unknown action {}", action);
  }
  return results;
}

}  // namespace
}  // namespace braise

int main() {
  using braise::Json;
  std::ios::sync_with_stdio(false);
  std::optional<braise::TextModel> model;
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = {{"result", braise::answer(Json::parse(line), model)}};
    } catch (const braise::InputError& error) {
      reply = {{"error", error.what()}, {"status", braise::kExitBadInput}};
    } catch (const std::exception& error) {
      reply = {{"error", error.what()}, {"status", braise::kExitFailure}};
    }
    std::cout << braise::json_text(reply) << '\n' << std::flush;
  }
}
