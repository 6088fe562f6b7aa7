#include "job/architecture.h"

#include <cmath>

namespace braise {
namespace {

// Far above any real model, and low enough that no product of dimensions overflows.
constexpr int64_t kMaxLayers = 4096;
constexpr int64_t kMaxWidth = int64_t{1} << 24;

// Reads a config.json, where null means the same as absent.
class ConfigReader {
 public:
  ConfigReader(std::string_view origin, Problems& problems) : origin_(origin), problems_(problems) {}

  static const Json* find(const Json& object, const char* key) {
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? nullptr : &*found;
  }

  int64_t count(const Json& object, const char* key, int64_t fallback) {
    const Json* value = find(object, key);
    if (value == nullptr) return fallback;
    if (value->is_number_integer() && value->get<int64_t>() > 0) return value->get<int64_t>();
    problems_.add("{}: {} must be a positive whole number, not {}", origin_, key, json_text(*value));
    return fallback;
  }

  double number(const Json& object, const char* key, double fallback) {
    const Json* value = find(object, key);
    if (value == nullptr) return fallback;
    if (value->is_number() && value->get<double>() > 0) return value->get<double>();
    problems_.add("{}: {} must be a positive number, not {}", origin_, key, json_text(*value));
    return fallback;
  }

  void require(const Json& object, const char* key, const Json& supported) {
    const Json* value = find(object, key);
    if (value == nullptr || *value == supported) return;
    problems_.add("{}: {} is {}, and Braise computes only {}", origin_, key, json_text(*value),
                  json_text(supported));
  }

  std::optional<RopeScaling> rope_scaling(const Json& object) {
    require(object, "partial_rotary_factor", 1.0);
    const Json* type = find(object, "rope_type");
    if (type == nullptr) type = find(object, "type");
    if (type == nullptr ? !object.contains("factor") : *type == "default") return std::nullopt;
    if (type == nullptr || *type != "llama3") {
      problems_.add("{}: the rotary scaling type is {}, and Braise computes only \"default\" and \"llama3\"",
                    origin_, type == nullptr ? "missing" : json_text(*type));
      return std::nullopt;
    }
    for (const char* key :
         {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}) {
      if (find(object, key) == nullptr) problems_.add("{}: llama3 rotary scaling needs {}", origin_, key);
    }
    return RopeScaling{number(object, "factor", 8), number(object, "low_freq_factor", 1),
                       number(object, "high_freq_factor", 4),
                       count(object, "original_max_position_embeddings", 8192)};
  }

  // transformers 4 wrote rope_theta and rope_scaling; 5 writes both inside rope_parameters.
  void read_rope(const Json& config, Architecture& model) {
    std::optional<double> theta;
    if (find(config, "rope_theta") != nullptr) theta = number(config, "rope_theta", model.rope_theta);
    bool scaling_seen = false;
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      const Json* settings = find(config, key);
      if (settings == nullptr) continue;
      if (!settings->is_object()) {
        problems_.add("{}: {} must be an object, not {}", origin_, key, json_text(*settings));
        continue;
      }
      if (find(*settings, "rope_theta") != nullptr) {
        const double inner = number(*settings, "rope_theta", model.rope_theta);
        if (theta && *theta != inner) {
          problems_.add("{}: rope_theta is {} but {}.rope_theta is {}; keep the right one", origin_, *theta,
                        key, inner);
        }
        theta = inner;
      }
      const std::optional<RopeScaling> scaling = rope_scaling(*settings);
      if (scaling_seen && scaling != model.rope_scaling) {
        problems_.add("{}: rope_scaling and rope_parameters disagree; keep the right one", origin_);
      }
      model.rope_scaling = scaling;
      scaling_seen = true;
    }
    model.rope_theta = theta.value_or(model.rope_theta);
  }

 private:
  std::string_view origin_;
  Problems& problems_;
};

}  // namespace

Architecture architecture_from_config(const Json& config, std::string_view origin) {
  if (!config.is_object()) refuse("{}: expected a JSON object that describes a model", origin);
  const Json* family = ConfigReader::find(config, "model_type");
  if (family == nullptr || *family != "llama") {
    refuse("{}: model_type is {}; the known architectures are: llama", origin,
           family == nullptr ? "missing" : json_text(*family));
  }
  Problems problems;
  ConfigReader read(origin, problems);
  Architecture model;
  model.layers = read.count(config, "num_hidden_layers", model.layers);
  model.hidden = read.count(config, "hidden_size", model.hidden);
  model.heads = read.count(config, "num_attention_heads", model.heads);
  model.kv_heads = read.count(config, "num_key_value_heads", model.heads);
  model.head_dim = read.count(config, "head_dim", model.hidden / model.heads);
  model.ffn = read.count(config, "intermediate_size", model.ffn);
  model.vocab = read.count(config, "vocab_size", model.vocab);
  model.max_positions = read.count(config, "max_position_embeddings", model.max_positions);
  model.norm_epsilon = read.number(config, "rms_norm_eps", model.norm_epsilon);
  model.init_std = read.number(config, "initializer_range", model.init_std);
  if (const Json* tied = ConfigReader::find(config, "tie_word_embeddings")) {
    model.tied_embeddings = *tied == true;
    if (!tied->is_boolean()) problems.add("{}: tie_word_embeddings must be true or false", origin);
  }
  read.read_rope(config, model);
  read.require(config, "hidden_act", "silu");
  read.require(config, "attention_bias", false);
  read.require(config, "mlp_bias", false);
  read.require(config, "attention_dropout", 0.0);
  read.require(config, "partial_rotary_factor", 1.0);
  if (ConfigReader::find(config, "quantization_config") != nullptr) {
    problems.add("{}: the model is already quantized; name the original, which QLoRA quantizes itself",
                 origin);
  }
  Problems impossible;
  check_architecture(model, impossible);
  for (const std::string& message : impossible.messages()) problems.add("{}: {}", origin, message);
  problems.refuse_if_any();
  return model;
}

Json config_from_architecture(const Architecture& architecture, const Json& base) {
  Json config = base;
  for (const char* stale : {"_name_or_path", "transformers_version", "rope_parameters", "auto_map"}) {
    config.erase(stale);
  }
  config["architectures"] = Json::array({"LlamaForCausalLM"});
  config["model_type"] = architecture.family;
  config["num_hidden_layers"] = architecture.layers;
  config["hidden_size"] = architecture.hidden;
  config["num_attention_heads"] = architecture.heads;
  config["num_key_value_heads"] = architecture.kv_heads;
  config["head_dim"] = architecture.head_dim;
  config["intermediate_size"] = architecture.ffn;
  config["vocab_size"] = architecture.vocab;
  config["max_position_embeddings"] = architecture.max_positions;
  config["hidden_act"] = "silu";
  config["rms_norm_eps"] = architecture.norm_epsilon;
  config["initializer_range"] = architecture.init_std;
  config["tie_word_embeddings"] = architecture.tied_embeddings;
  // The older layout, which every version reads. An older version would pass over the newer one in silence.
  config["rope_theta"] = architecture.rope_theta;
  config["rope_scaling"] = nullptr;
  if (const auto& scaling = architecture.rope_scaling) {
    config["rope_scaling"] = {
        {"rope_type", "llama3"},
        {"factor", scaling->factor},
        {"low_freq_factor", scaling->low_freq_factor},
        {"high_freq_factor", scaling->high_freq_factor},
        {"original_max_position_embeddings", scaling->original_max_position_embeddings}};
  }
  return config;
}

void check_architecture(const Architecture& architecture, Problems& problems) {
  const auto in_range = [&](const char* key, int64_t value, int64_t limit) {
    if (value < 1 || value > limit) problems.add("{} is {}; it must be between 1 and {}", key, value, limit);
  };
  in_range("num_hidden_layers", architecture.layers, kMaxLayers);
  in_range("hidden_size", architecture.hidden, kMaxWidth);
  in_range("num_attention_heads", architecture.heads, kMaxLayers);
  in_range("intermediate_size", architecture.ffn, kMaxWidth);
  in_range("vocab_size", architecture.vocab, kMaxWidth);
  if (architecture.heads < 1) return;
  if (architecture.kv_heads < 1 || architecture.heads % architecture.kv_heads != 0) {
    problems.add("num_key_value_heads ({}) must divide num_attention_heads ({})", architecture.kv_heads,
                 architecture.heads);
  }
  if (architecture.hidden % architecture.heads != 0) {
    problems.add("num_attention_heads ({}) must divide hidden_size ({})", architecture.heads,
                 architecture.hidden);
  } else if (architecture.head_dim < 2 || architecture.head_dim > kMaxLayers ||
             architecture.head_dim % 2 != 0) {
    problems.add("the head size (hidden_size / num_attention_heads) is {}; it must be even and at most {}",
                 architecture.head_dim, kMaxLayers);
  }
  if (const auto& scaling = architecture.rope_scaling;
      scaling && scaling->high_freq_factor <= scaling->low_freq_factor) {
    problems.add("rope_scaling.high_freq_factor ({}) must be above low_freq_factor ({})",
                 scaling->high_freq_factor, scaling->low_freq_factor);
  }
}

}  // namespace braise
