// Turns each request into a call of the Decoder, and its answer into events.
#include "engine/decode/requests.h"

#include "base/files.h"
#include "base/random.h"
#include "base/system/activity.h"
#include "engine/decode/decoder.h"
#include "formats/events.h"
#include "image/image.h"

namespace braise {
namespace {

// Nodes need not see each other's files, so the first rank reads the images.
Prompt read_prompt(const Json& prompt, uint64_t seed, const Mesh& mesh) {
  Prompt read{.ids = prompt.value("ids", std::vector<int32_t>()),
              .random_key = random_word(random_key(seed, "sampling"), prompt.value("record", uint64_t{0}))};
  for (const std::string& path : prompt.value("images", std::vector<std::string>()))
    read.images.push_back(mesh.broadcast(mesh.rank() == 0 ? read_file(path, kMaxImageBytes) : "", 0));
  return read;
}

GenerationSettings read_settings(const Json& request) {
  return {.sampling = {request.value("temperature", 1.0), request.value("top_k", int64_t{0}),
                       request.value("top_p", 1.0)},
          .samples = request.value("samples", int64_t{1}),
          .max_new_tokens = request.value("max_new_tokens", int64_t{64}),
          .stop_ids = request.value("stop_ids", std::vector<int32_t>())};
}

const char* reason_of(const Completion& completion) {
  return completion.stop_id ? "stop" : "length";
}

void emit_logits(const Tensor& logits) {
  Json values = Json::array();
  for (const Tensor& row : logits.unbind())
    values.push_back(
        std::vector<float>(row.const_data_ptr<float>(), row.const_data_ptr<float>() + row.numel()));
  emit("logits", {{"values", values}});
}

void answer(Model& model, const Json& request) {
  Decoder decoder(model, {.sequences = request.value("batch_size", int64_t{0})});
  const auto read = [&](const Json& prompt) {
    return read_prompt(prompt, request.value("seed", uint64_t{0}), model.target().mesh);
  };
  if (request.contains("prompts")) {
    std::vector<Prompt> prompts;
    for (const Json& prompt : request["prompts"]) prompts.push_back(read(prompt));
    decoder.generate(prompts, read_settings(request),
                     {.on_completion = [](size_t index, const Completion& one) {
                       emit("answer", {{"index", index}, {"ids", one.ids}, {"reason", reason_of(one)}});
                     }});
    emit("answered", Json::object());
  } else if (request.contains("continuations")) {
    std::vector<Continuation> continuations;
    for (const Json& one : request["continuations"]) continuations.push_back({read(one), one.at("first")});
    emit("likelihoods", {{"values", decoder.log_likelihoods(continuations)}});
  } else if (request.value("logits", false)) {
    emit_logits(decoder.logits(read(request)));
  } else {
    GenerationSettings settings = read_settings(request);
    settings.samples = 1;
    const auto emit_token = [](size_t /*completion*/, int32_t id) { emit("token", {{"id", id}}); };
    const std::vector<Completion> one = decoder.generate(std::array{read(request)}, settings, {emit_token});
    emit("generated", {{"reason", reason_of(one.front())}});
  }
}

}  // namespace

Json next_request(const Mesh& mesh, std::istream& requests) {
  std::string line;
  // An empty line says that the other end is still at work.
  while (mesh.rank() == 0 && line.empty() && std::getline(requests, line)) note_progress();
  line = mesh.broadcast(line, 0);
  return line.empty() ? Json() : parse_json(line, "the request");
}

Json serve_requests(Model& model, std::istream& requests) {
  while (true) {
    const Json request = next_request(model.target().mesh, requests);
    if (request.is_null()) return nullptr;
    if (request.contains("done")) return request["done"];
    answer(model, request);
  }
}

}  // namespace braise
