// Settles the architecture from the named model or family and the recipe.
#include <cmath>

#include "arch/config/wrappers.h"
#include "arch/family.h"
#include "base/files.h"
#include "base/strings.h"
#include "formats/image_settings.h"
#include "formats/model_folder.h"
#include "formats/run_names.h"
#include "job/parallel/slices.h"
#include "recipe/to_job/to_job.h"

namespace braise {
namespace {

constexpr const char* kFamilyKey = "model.model_type";
constexpr const char* kPositionsKey = "model.max_position_embeddings";
constexpr const char* kExpertWidthKey = "model.moe_intermediate_size";
constexpr const char* kRowKey = "model.max_context_width";

struct Dimension {
  const char* key;
  int64_t Architecture::* field;
};

constexpr Dimension kDimensions[] = {{"model.num_hidden_layers", &Architecture::layers},
                                     {"model.hidden_size", &Architecture::hidden},
                                     {"model.num_attention_heads", &Architecture::heads},
                                     {"model.num_key_value_heads", &Architecture::kv_heads},
                                     {"model.head_dim", &Architecture::head_dim},
                                     {"model.intermediate_size", &Architecture::ffn},
                                     {"model.vocab_size", &Architecture::vocab},
                                     {"model.num_local_experts", &Architecture::experts}};

// A new linear or yarn scaling stretches the model's own context, by default to the rows' length.
RopeScaling new_scaling(const Settings& settings, RopeKind kind, const Architecture& model) {
  if (kind == RopeKind::kLlama3) return {};
  const char* original_key = "model.rope_scaling.original_max_position_embeddings";
  const int64_t row = settings.integer(kRowKey);
  const int64_t original = settings.has(original_key) ? settings.integer(original_key)
                           : model.max_positions > 0  ? model.max_positions
                                                      : row;
  RopeScaling scaling{.factor = std::max(1.0, static_cast<double>(row) / static_cast<double>(original)),
                      .kind = kind};
  if (kind == RopeKind::kYarn) scaling.original_max_position_embeddings = original;
  return scaling;
}

void apply_rope_scaling(Settings& settings, Architecture& model) {
  const std::string prefix = "model.rope_scaling.";
  const std::string type = settings.text(prefix + "rope_type");
  std::optional<RopeScaling>& scaling = model.rope_scaling;
  if (type == "default") {
    scaling.reset();
  } else if (const auto kind = Json(type).get<RopeKind>();
             !type.empty() && (!scaling || scaling->kind != kind)) {
    if (scaling && kind != RopeKind::kLlama3 && wants_weights(settings)) {
      return settings.reject(prefix + "rope_type",
                             "would replace the {} scaling that the model was trained with; set it to null, "
                             "and raise {}factor",
                             Json(scaling->kind).get<std::string>(), prefix);
    }
    scaling = new_scaling(settings, kind, model);
    if (scaling->factor == 1 && !settings.has(prefix + "factor"))
      settings.reject(prefix + "rope_type",
                      "has nothing to stretch; set {}factor, or a {} beyond the model's context", prefix,
                      kRowKey);
  } else if (const int64_t row = settings.integer(kRowKey);
             is_among(type, {"yarn", "linear"}) && model.max_positions > 0 && row > model.max_positions) {
    scaling->factor *= static_cast<double>(row) / static_cast<double>(model.max_positions);
  }
  // A type that is written, even as null, says that the factors are not meant to apply.
  const bool type_forgotten = settings.find(prefix + "rope_type") == nullptr;
  const auto apply = [&](const std::string& name, auto field, std::initializer_list<RopeKind> kinds) {
    if (scaling && std::ranges::count(kinds, scaling->kind) > 0) {
      settings.read(prefix + name, (*scaling).*field);
    } else if (type_forgotten && settings.has(prefix + name)) {
      settings.reject(prefix + name, "needs {}rope_type={}", prefix, Json(*kinds.begin()).get<std::string>());
    }
  };
  apply("factor", &RopeScaling::factor,
        {RopeKind::kLlama3, RopeKind::kYarn, RopeKind::kLinear, RopeKind::kProportional});
  apply("low_freq_factor", &RopeScaling::low_freq_factor, {RopeKind::kLlama3});
  apply("high_freq_factor", &RopeScaling::high_freq_factor, {RopeKind::kLlama3});
  apply("original_max_position_embeddings", &RopeScaling::original_max_position_embeddings,
        {RopeKind::kLlama3, RopeKind::kYarn});
}

const char* epsilon_key(const Settings& settings) {
  return settings.has("model.rms_norm_eps") ? "model.rms_norm_eps" : "model.layernorm_epsilon";
}

// The family that the recipe asks for, or null if it is unknown.
const Family* named_family(Settings& settings) {
  const std::string type = settings.text(kFamilyKey);
  static const std::map<std::string, std::string_view> upstream_names = {{"", "llama"},
                                                                         {"llama_v2", "llama"},
                                                                         {"llama_v3", "llama"},
                                                                         {"gpt3", "gpt2"},
                                                                         {"deepseek_r1", "deepseek_v3"},
                                                                         {"deepseek_r1_llama_v3", "llama"},
                                                                         {"deepseek_r1_qwen_v2", "qwen2"}};
  const Wrapper* wrapper = find_wrapper(type);
  const Family* family = find_family(wrapper != nullptr              ? wrapper->families.front()
                                     : upstream_names.contains(type) ? upstream_names.at(type)
                                                                     : std::string_view(type));
  if (family == nullptr) {
    settings.reject(kFamilyKey, "is {}; the known architectures are: {} (and gpt3, llama_v2, llama_v3)",
                    type.substr(0, 100), family_names());
  }
  return family;
}

// Upstream has had three names for it. The first that is set wins.
constexpr const char* kWindowKeys[] = {"model.sliding_window", "model.mistral_sliding_window",
                                       "model.mixtral_sliding_window"};

const char* window_key(const Settings& settings) {
  const auto* key = std::ranges::find_if(kWindowKeys, [&](const char* name) { return settings.has(name); });
  return key == std::end(kWindowKeys) ? kWindowKeys[0] : *key;
}

// The keys that only some families have a use for. check_architecture() refuses them for the others.
void apply_variant(Settings& settings, Architecture& model) {
  settings.read(window_key(settings), model.sliding_window);
  for (const char* key : kWindowKeys) {
    if (settings.has(key) && settings.integer(key) != model.sliding_window)
      settings.warn(key, "is not used: {} ({}) wins", window_key(settings), model.sliding_window);
  }
  if (!settings.flag("model.use_sliding_window") && settings.has(window_key(settings)))
    model.sliding_window = 0;
  forget_missing_layers(model);
  settings.read(kExpertWidthKey, model.mixture.width);
  if (model.experts > 0) settings.read("model.num_experts_per_tok", model.experts_per_token);
  settings.read("model.activation", model.activation);
  settings.read("model.rotary_percentage", model.rotary_share);
  if (settings.has("model.parallel_residual") &&
      settings.flag("model.parallel_residual") == (model.residual == Residual::kSerial)) {
    model.residual = model.residual == Residual::kSerial ? Residual::kParallel : Residual::kSerial;
  }
  settings.read("model.hidden_dropout", model.embedding_dropout);
  settings.read("model.hidden_dropout", model.residual_dropout);
  settings.read("model.attention_dropout", model.attention_dropout);
  settings.read("model.use_scaled_init_method", model.scaled_output_init);
}

Architecture apply_recipe(Settings& settings, const Architecture& base) {
  Architecture model = base;
  for (const auto& [key, field] : kDimensions) {
    settings.read(key, model.*field);
  }
  // A dimension that the base derived from others is derived again from the recipe's.
  if (!settings.has("model.num_key_value_heads") && base.kv_heads == base.heads) model.kv_heads = model.heads;
  if (!settings.has("model.head_dim") && base.head_dim * base.heads == base.hidden && !base.latent) {
    model.head_dim = model.hidden / model.heads;
  }
  if (!settings.has("model.intermediate_size") && !is_gated(base.activation) && base.ffn == 4 * base.hidden) {
    model.ffn = 4 * std::min(model.hidden, int64_t{1} << 40);
  }
  settings.read("model.tie_word_embeddings", model.tied_embeddings);
  settings.read("model.initializer_range", model.init_std);
  settings.read("model.rope_theta", model.rope_theta);
  settings.read(epsilon_key(settings), model.norm_epsilon);
  if (settings.has("model.layernorm_epsilon") &&
      settings.number("model.layernorm_epsilon") != model.norm_epsilon) {
    settings.warn("model.layernorm_epsilon", "is not used: model.rms_norm_eps ({}) wins", model.norm_epsilon);
  }
  apply_rope_scaling(settings, model);
  apply_variant(settings, model);
  return model;
}

// False if the weights cannot fit the recipe.
bool compare_with_checkpoint(Settings& settings, const Architecture& model, const Architecture& checkpoint) {
  bool fits = true;
  const auto must_equal = [&](const char* key, const Json& stored) {
    if (!settings.has(key) || settings.value(key) == stored) return;
    settings.reject(key, "is {}, but the weights of {} have {}; set {}=null to take the model's value",
                    json_text(settings.value(key)), settings.text(kModelKey), json_text(stored), key);
    fits = false;
  };
  for (const auto& [key, field] : kDimensions) must_equal(key, checkpoint.*field);
  must_equal(kExpertWidthKey, checkpoint.mixture.width);
  must_equal("model.tie_word_embeddings", checkpoint.tied_embeddings);
  if (checkpoint.learned_positions) must_equal(kPositionsKey, checkpoint.max_positions);
  const auto should_equal = [&](const char* key, bool equal) {
    if (equal) return;
    settings.warn(
        key, "differs from the config.json of {}, so training starts from a changed model; {}=null keeps it",
        settings.text(kModelKey), key);
  };
  should_equal("model.rope_theta", model.rope_theta == checkpoint.rope_theta);
  // Whoever names a kind that stretches the context means to.
  const std::string stretch = settings.text("model.rope_scaling.rope_type");
  should_equal("model.rope_scaling",
               model.rope_scaling == checkpoint.rope_scaling || stretch == "yarn" || stretch == "linear");
  should_equal(epsilon_key(settings), model.norm_epsilon == checkpoint.norm_epsilon);
  should_equal(window_key(settings), model.sliding_window == checkpoint.sliding_window);
  should_equal("model.num_experts_per_tok", model.experts_per_token == checkpoint.experts_per_token);
  should_equal("model.activation", model.activation == checkpoint.activation);
  should_equal("model.rotary_percentage", model.rotary_share == checkpoint.rotary_share);
  should_equal("model.parallel_residual", model.residual == checkpoint.residual);
  return fits;
}

bool check_dimensions(Settings& settings, const Architecture& model) {
  std::vector<std::string> keys = {"model.rope_scaling.high_freq_factor",
                                   "model.rope_scaling.low_freq_factor",
                                   "model.sliding_window",
                                   "model.rope_theta",
                                   "model.activation",
                                   "model.rotary_percentage",
                                   "model.parallel_residual",
                                   "model.num_experts_per_tok",
                                   kExpertWidthKey,
                                   kPositionsKey};
  for (const Dimension& dimension : kDimensions) keys.emplace_back(dimension.key);
  Problems found;
  check_architecture(model, found);
  for (const std::string& message : found.messages()) settings.reject_first_named(keys, message);
  return found.empty();
}

void check_fp8_widths(Settings& settings, const Architecture& model) {
  std::vector<std::string> odd;
  for (const auto& [name, width] :
       {std::pair{"hidden_size", model.hidden},
        {"intermediate_size", model.ffn},
        {"num_attention_heads x head_dim", model.heads * model.head_dim},
        {"2 x num_key_value_heads x head_dim", 2 * model.kv_heads * model.head_dim}}) {
    if (width % kFp8Multiple != 0) odd.push_back(fmt::format("{} is {}", name, width));
  }
  if (const std::string layer = odd.empty() ? unfit_for_fp8(model, 1) : ""; !layer.empty())
    odd.push_back(layer);
  if (odd.empty()) return;
  settings.reject("model.fp8",
                  "needs widths that are multiples of {}, but {}; change them or set model.fp8=false",
                  kFp8Multiple, fmt::join(odd, " and "));
}

void check_size_is_given(Settings& settings, const Architecture& usual) {
  std::vector<std::string> unset;
  for (const size_t index : {0, 1, 2, 5}) {
    const auto& [key, field] = kDimensions[index];
    const bool follows =
        field == &Architecture::ffn && !is_gated(usual.activation) && settings.has("model.hidden_size");
    if (!settings.has(key) && !settings.is_wrong(key) && !follows)
      unset.push_back(fmt::format("{}={}", key, usual.*field));
  }
  if (unset.size() == 4 && usual.family == "llama") {
    settings.reject(kModelKey,
                    "is not set, and neither is a size; name a model, or set model.num_hidden_layers, "
                    "model.hidden_size, model.num_attention_heads and model.intermediate_size");
  } else if (!unset.empty()) {
    settings.warn(kModelKey, "is not set, so these are as in {}: {}",
                  usual.family == "llama" ? "a 7B Llama" : "transformers' default " + usual.family,
                  fmt::join(unset, " "));
  }
}

void check_starting_point(Settings& settings) {
  if (settings.is_plan() && wants_weights(settings)) return;
  if (wants_weights(settings) && !settings.has(kModelKey)) {
    settings.reject(
        kModelKey,
        "is not set, but model.do_finetune is true; name the model, or set model.do_finetune=false");
  } else if (!wants_weights(settings) && settings.has("model.peft.peft_type")) {
    settings.reject("model.peft.peft_type", "adapts trained weights; set {} and leave model.do_finetune true",
                    kModelKey);
  }
}

// Which layers have windows, experts or attention follows from their number. 0: the family's own.
int64_t layers_to_make(const Settings& settings, const Family& family) {
  const char* key = kDimensions[0].key;
  const int64_t wanted = settings.has(key) ? settings.integer(key) : 0;
  return refusal_of([&] { default_architecture(family.name, wanted); }).empty() ? wanted : 0;
}

// The dimensions that the recipe leaves out. Nothing if they cannot be had.
std::optional<Architecture> read_base(Settings& settings, const ModelSource& source, Job& job) {
  const Family* family = named_family(settings);
  if (settings.is_wrong(kModelKey) || family == nullptr) return std::nullopt;
  Architecture base;
  fs::path folder;
  if (job.model.source.empty()) {
    const bool sees =
        family->name == "mllama" || (family->name == "llama" && settings.flag("model.multi_modal"));
    base =
        sees ? usual_vision_model() : default_architecture(family->name, layers_to_make(settings, *family));
    check_size_is_given(settings, base);
    base.max_positions = 0;
  } else {
    const std::string name = expand_home(job.model.source);
    const auto fetch = [&] {
      refuse_run_folder(folder_meant_by(name, settings.text("base_results_dir")), "config.json", kModelLink,
                        "; or name the base, and give the adapter as model.peft.initial_adapter");
      folder = source.model_folder(name, access_token(settings), false);
      job.model.config = read_json(folder / "config.json");
      base = architecture_from_config(job.model.config, (folder / "config.json").string());
      read_image_settings(folder, base);
    };
    if (!may_fetch(settings, name) || !settings.attempt(kModelKey, fetch)) return std::nullopt;
    // A random start has no towers to copy, so it is the text model alone.
    if (!base.wrapper.empty() && !wants_weights(settings)) {
      job.model.config = text_config_of(job.model.config);
      base.wrapper.clear();
    }
    // Upstream's vision recipes say llama_v3.
    if (settings.has(kFamilyKey) && family->name != base.family &&
        settings.text(kFamilyKey) != base.wrapper && base.family != "mllama") {
      settings.warn(kFamilyKey, "is not used: the config.json of {} makes it a {} model", job.model.source,
                    base.family);
    }
  }
  read_text_settings(settings, source, folder, job.data);
  if (folder.empty() && !settings.has("model.vocab_size") && !job.data.tokenizer.empty())
    settings.attempt(kTokenizerKey, [&] { base.vocab = tokenizer_size(job.data.tokenizer); });
  return base;
}

// Settles max_positions, and holds a row length that the recipe leaves unset within it.
void fit_positions(Settings& settings, const std::optional<Architecture>& base, bool keeps_weights,
                   Job& job) {
  Architecture& model = job.model.architecture;
  int64_t& row_length = job.data.row_length;
  if (const auto& scaling = model.rope_scaling;
      base && scaling && scaling != base->rope_scaling && scaling->kind != RopeKind::kLlama3) {
    constexpr double kMostPositions = 1 << 30;
    const auto original = static_cast<double>(
        scaling->kind == RopeKind::kYarn ? scaling->original_max_position_embeddings : base->max_positions);
    const double earlier =
        scaling->kind != RopeKind::kYarn && base->rope_scaling && base->rope_scaling->kind == scaling->kind
            ? base->rope_scaling->factor
            : 1;
    model.max_positions = std::llround(std::min(original * scaling->factor / earlier, kMostPositions));
  }
  if (model.learned_positions) settings.read(kPositionsKey, model.max_positions);
  if ((model.learned_positions || keeps_weights) && model.max_positions > 0 && !settings.has(kRowKey)) {
    row_length = std::min(row_length, model.max_positions);
  }
  if (row_length <= model.max_positions) return;
  if (model.learned_positions && (keeps_weights || settings.has(kPositionsKey))) {
    settings.reject(kRowKey, "is {0}, but the model has only {1} learned positions; set {2}={1}", row_length,
                    model.max_positions, kRowKey);
  } else if (keeps_weights && model.max_positions > 0) {
    const RopeKind kind = model.rope_scaling ? model.rope_scaling->kind : RopeKind::kYarn;
    const bool stretches = kind == RopeKind::kYarn || kind == RopeKind::kLinear;
    settings.warn(
        kRowKey, "is {0}, but {1} was made for {2} tokens; set {3}={2}{4}", row_length, job.model.source,
        model.max_positions, kRowKey,
        stretches ? ", or extend it with model.rope_scaling.rope_type=" + Json(kind).get<std::string>() : "");
  }
  model.max_positions = row_length;
}

}  // namespace

bool read_model(Settings& settings, const ModelSource& source, Job& job) {
  check_starting_point(settings);
  job.model.source = settings.text(kModelKey);
  job.lora = read_lora(settings);
  const std::optional<Architecture> base = read_base(settings, source, job);
  Architecture& model = job.model.architecture;
  const auto is_wrong = [&](const Dimension& dimension) { return settings.is_wrong(dimension.key); };
  const bool has_weights = wants_weights(settings) && !job.model.source.empty();
  if (base) {
    model = apply_recipe(settings, *base);
    apply_vision_keys(settings, *base, has_weights, model);
  }
  const bool known = base && std::ranges::none_of(kDimensions, is_wrong) &&
                     (!has_weights || compare_with_checkpoint(settings, model, *base));
  fit_positions(settings, base, known && has_weights, job);
  if (!known || !check_dimensions(settings, model)) {
    if (job.lora) check_lora_targets(settings, base);
    return false;
  }
  if (job.lora) fit_lora(settings, job);
  if (job.compute.fp8) check_fp8_widths(settings, model);
  if (job.data.tokenizer == "bytes" && model.vocab < tokenizer_size("bytes")) {
    settings.reject(kTokenizerKey,
                    "is bytes, which has {} ids, but the vocabulary is {}; raise model.vocab_size",
                    tokenizer_size("bytes"), model.vocab);
  }
  return true;
}

void fetch_weights(Settings& settings, const ModelSource& source, Job& job) {
  if (!settings.problems().empty() || !wants_weights(settings) || settings.is_plan()) return;
  settings.attempt(kModelKey, [&] {
    job.model.weights_dir = source.model_folder(expand_home(job.model.source), access_token(settings), true);
  });
}

}  // namespace braise
