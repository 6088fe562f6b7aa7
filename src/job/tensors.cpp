#include "job/tensors.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace braise {
namespace {

constexpr std::string_view kWeightSuffix = ".weight";

// In the order of use. The matrices are the linear layers.
std::vector<WeightInfo> layer_weights(const Architecture& model, int64_t layer) {
  const auto name = [&](const char* module) {
    return fmt::format("model.layers.{}.{}.weight", layer, module);
  };
  const int64_t query_width = model.heads * model.head_dim;
  const int64_t key_width = model.kv_heads * model.head_dim;
  return {
      {"attention_norm", {{name("input_layernorm"), {model.hidden}, Split::kResidual, Initial::kOnes}}},
      {"qkv",
       {{name("self_attn.q_proj"), {query_width, model.hidden}},
        {name("self_attn.k_proj"), {key_width, model.hidden}, Split::kKvHeads},
        {name("self_attn.v_proj"), {key_width, model.hidden}, Split::kKvHeads}}},
      {"attention_out", {{name("self_attn.o_proj"), {model.hidden, query_width}, Split::kColumns}}},
      {"mlp_norm", {{name("post_attention_layernorm"), {model.hidden}, Split::kResidual, Initial::kOnes}}},
      {"gate_up",
       {{name("mlp.gate_proj"), {model.ffn, model.hidden}},
        {name("mlp.up_proj"), {model.ffn, model.hidden}}}},
      {"down", {{name("mlp.down_proj"), {model.hidden, model.ffn}, Split::kColumns}}},
  };
}

bool is_linear(const WeightInfo& weight) {
  return weight.tensors.front().shape.size() == 2;
}

// The A matrices of one linear layer are stacked, since they share its input.
void add_adapters(UnitInfo& layer, const LoraSpec& lora) {
  std::vector<WeightInfo> adapters;
  for (WeightInfo& base : layer.weights) {
    if (!is_linear(base)) continue;
    if (lora.quantize_base) base.storage = Storage::kNf4;
    WeightInfo stacked{base.role + ".lora_A"};
    for (const TensorInfo& tensor : base.tensors) {
      const std::string module = module_name(tensor.name);
      if (std::ranges::find(lora.targets, module) == lora.targets.end()) continue;
      const bool by_input = tensor.split == Split::kColumns;
      stacked.tensors.push_back({adapter_tensor_name(tensor.name, 'A'),
                                 {lora.rank, tensor.shape[1]},
                                 by_input ? Split::kColumns : Split::kNone,
                                 Initial::kKaimingUniform});
      adapters.push_back({module + ".lora_B",
                          {{adapter_tensor_name(tensor.name, 'B'),
                            {tensor.shape[0], lora.rank},
                            by_input ? Split::kNone : tensor.split,
                            Initial::kZeros}}});
    }
    if (!stacked.tensors.empty()) adapters.push_back(std::move(stacked));
  }
  layer.weights.insert(layer.weights.end(), adapters.begin(), adapters.end());
}

}  // namespace

int64_t TensorInfo::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<int64_t> WeightInfo::shape() const {
  std::vector<int64_t> stacked = tensors.front().shape;
  for (size_t index = 1; index < tensors.size(); ++index) stacked[0] += tensors[index].shape[0];
  return stacked;
}

int64_t WeightInfo::size() const {
  return TensorInfo{"", shape()}.size();
}

std::vector<UnitInfo> describe_model(const Architecture& architecture, const std::optional<LoraSpec>& lora) {
  const std::vector<int64_t> table = {architecture.vocab, architecture.hidden};
  std::vector<UnitInfo> units = {{"embedding", {{"embedding", {{"model.embed_tokens.weight", table}}}}}};
  for (int64_t layer = 0; layer < architecture.layers; ++layer) {
    units.push_back({fmt::format("layer {}", layer), layer_weights(architecture, layer)});
  }
  units.push_back(
      {"head", {{"norm", {{"model.norm.weight", {architecture.hidden}, Split::kResidual, Initial::kOnes}}}}});
  if (!architecture.tied_embeddings) units.back().weights.push_back({"output", {{"lm_head.weight", table}}});
  if (!lora) return units;

  for (UnitInfo& unit : units) {
    for (WeightInfo& weight : unit.weights) weight.storage = Storage::kFrozen;
  }
  for (int64_t layer = 0; layer < architecture.layers; ++layer) add_adapters(units[1 + layer], *lora);
  return units;
}

std::vector<TensorInfo> list_tensors(const std::vector<UnitInfo>& units, Storage storage) {
  std::vector<TensorInfo> tensors;
  for (const UnitInfo& unit : units) {
    for (const WeightInfo& weight : unit.weights) {
      if (weight.storage == storage)
        tensors.insert(tensors.end(), weight.tensors.begin(), weight.tensors.end());
    }
  }
  return tensors;
}

std::vector<std::string> lora_target_names(const Architecture& architecture) {
  std::vector<std::string> names;
  for (const WeightInfo& weight : layer_weights(architecture, 0)) {
    if (!is_linear(weight)) continue;
    for (const TensorInfo& tensor : weight.tensors) names.push_back(module_name(tensor.name));
  }
  return names;
}

std::string module_name(const std::string& tensor_name) {
  const std::string module = tensor_name.substr(0, tensor_name.size() - kWeightSuffix.size());
  return module.substr(module.rfind('.') + 1);
}

std::string adapter_tensor_name(const std::string& base_name, char matrix) {
  return fmt::format("base_model.model.{}.lora_{}.weight",
                     base_name.substr(0, base_name.size() - kWeightSuffix.size()), matrix);
}

ParameterCount count_parameters(const std::vector<UnitInfo>& units) {
  ParameterCount count;
  for (const UnitInfo& unit : units) {
    for (const WeightInfo& weight : unit.weights) {
      count.total += weight.size();
      if (weight.storage == Storage::kTrainable) count.trainable += weight.size();
    }
  }
  return count;
}

}  // namespace braise
