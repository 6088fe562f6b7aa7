#include "job/job.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"

// An empty optional is null.
template <typename Value>
struct nlohmann::adl_serializer<std::optional<Value>> {
  static void to_json(braise::Json& json, const std::optional<Value>& value) {
    json = value ? braise::Json(*value) : braise::Json();
  }
  static void from_json(const braise::Json& json, std::optional<Value>& value) {
    value = json.is_null() ? std::nullopt : std::optional(json.get<Value>());
  }
};

namespace braise {

NLOHMANN_JSON_SERIALIZE_ENUM(Precision, {{Precision::kAuto, "auto"},
                                         {Precision::kFloat32, "fp32"},
                                         {Precision::kBFloat16, "bf16"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Accelerator, {{Accelerator::kAuto, "auto"},
                                           {Accelerator::kCpu, "cpu"},
                                           {Accelerator::kGpu, "gpu"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Recompute, {{Recompute::kNone, "none"},
                                         {Recompute::kSelective, "selective"},
                                         {Recompute::kFull, "full"},
                                         {Recompute::kAuto, "auto"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Balancing, {{Balancing::kSinkhorn, "sinkhorn"},
                                         {Balancing::kAuxLoss, "aux_loss"},
                                         {Balancing::kNone, "none"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Sharded, {{Sharded::kWeights, "weights"},
                                       {Sharded::kGradients, "gradients"},
                                       {Sharded::kOptimizer, "optimizer"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Monitor, {{Monitor::kStep, "step"},
                                       {Monitor::kLoss, "loss"},
                                       {Monitor::kValidationLoss, "val_loss"}})
NLOHMANN_JSON_SERIALIZE_ENUM(NormKind, {{NormKind::kRms, "rms"}, {NormKind::kLayer, "layer"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Activation, {{Activation::kSwiGlu, "swiglu"},
                                          {Activation::kGelu, "gelu"},
                                          {Activation::kGeluTanh, "gelu_tanh"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Residual, {{Residual::kSerial, "serial"},
                                        {Residual::kParallel, "parallel"},
                                        {Residual::kParallelSharedNorm, "parallel_shared_norm"}})
NLOHMANN_JSON_SERIALIZE_ENUM(ScheduleKind,
                             {{ScheduleKind::kCosine, "cosine"}, {ScheduleKind::kLinear, "linear"}})

// These member names are the field names of job.json, which checkpoints store: renaming one needs a
// migration.
#define BRAISE_JSON_FIELDS NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT
BRAISE_JSON_FIELDS(RopeScaling, factor, low_freq_factor, high_freq_factor, original_max_position_embeddings)
BRAISE_JSON_FIELDS(VisionTower, hidden, heads, ffn, layers, gated_layers, tile_size, patch_size, max_tiles,
                   norm_epsilon, feature_layers, cross_attention_layers, image_token, pixel_mean, pixel_std)
BRAISE_JSON_FIELDS(Architecture, family, layers, hidden, heads, kv_heads, head_dim, ffn, experts,
                   experts_per_token, vocab, max_positions, norm_epsilon, rope_theta, rope_scaling,
                   tied_embeddings, init_std, scaled_output_init, norm, activation, residual,
                   learned_positions, rotary_share, qkv_bias, attention_out_bias, mlp_bias, qk_norm,
                   sliding_window, full_attention_layers, embedding_dropout, residual_dropout,
                   attention_dropout, vision)
BRAISE_JSON_FIELDS(ModelSpec, architecture, source, weights_dir, weights_fingerprint, assets_dir, config)
BRAISE_JSON_FIELDS(LoraSpec, rank, alpha, dropout, targets, quantize_base, initial_adapter,
                   adapter_fingerprint)
BRAISE_JSON_FIELDS(WeightedCorpus, prefix, weight)
BRAISE_JSON_FIELDS(CorporaSpec, train, validation, split, separate_documents, mask_document_ends)
BRAISE_JSON_FIELDS(DataSpec, train, validation, tokenizer, columns, row_length, packing, shuffle, synthetic,
                   images_per_row, skip_bad_records, held_out_share, max_records, template_pairs, corpora,
                   pair_separator, truncate, allow_empty_answers, read_test_files, vocab_file, merge_file,
                   train_shards, validation_shards, fingerprint, validation_fingerprint)
BRAISE_JSON_FIELDS(RouterSpec, balancing, aux_loss_coeff, z_loss_coeff)
BRAISE_JSON_FIELDS(BatchSpec, micro_rows, global_rows)
BRAISE_JSON_FIELDS(ParallelSpec, nodes, devices, pipeline, context, tensor, sequence_parallel, shard_degree,
                   sharded, prefetch, expert)
BRAISE_JSON_FIELDS(OptimizerSpec, beta1, beta2, epsilon, weight_decay, clip_norm, decay_vectors,
                   max_skipped_steps)
BRAISE_JSON_FIELDS(Schedule, kind, peak, minimum, warmup_steps, constant_steps, decay_steps)
BRAISE_JSON_FIELDS(Fp8Spec, history_length, most_recent)
BRAISE_JSON_FIELDS(ComputeSpec, accelerator, precision, fp8, recompute, offload_activations,
                   activation_horizon, deterministic, fused_kernels, fast_paths)
BRAISE_JSON_FIELDS(ValidationSpec, every_steps, every_epochs, micro_rows, share, max_batches)
BRAISE_JSON_FIELDS(CheckpointSpec, dir, resume_from, resume_if_exists, every_steps, every_seconds,
                   node_failure_hours, in_background, keep, monitor, highest_is_best, save_last,
                   export_every_steps, export_last, final_export_dir)
BRAISE_JSON_FIELDS(OutputSpec, run_dir, tensorboard_dir, log_every_steps, sample_prompt, trace_first_step,
                   trace_last_step)
BRAISE_JSON_FIELDS(BucketSpec, inputs, checkpoints, final_export)
BRAISE_JSON_FIELDS(RecoverySpec, max_restarts, hang_timeout_seconds, join_timeout_seconds, check_disk_room)
BRAISE_JSON_FIELDS(Job, name, id, submission, seed, max_steps, max_epochs, max_seconds, model, lora, router,
                   data, batch, parallel, optimizer, schedule, compute, validation, checkpoint, output,
                   buckets, recovery)

namespace {

constexpr int kJobVersion = 1;

// The JSON library passes over unknown fields and enum names, so we look for what did not survive a round
// trip.
void find_lost_fields(const Json& given, const Json& kept, const std::string& path, Problems& problems) {
  if (!given.is_object() || !kept.is_object()) {
    if (given != kept) problems.add("{} cannot be {}", path, json_text(given));
    return;
  }
  for (const auto& [key, value] : given.items()) {
    if (kept.contains(key)) {
      find_lost_fields(value, kept[key], fmt::format("{}.{}", path, key), problems);
    } else {
      problems.add("{}.{} is not a known field", path, key);
    }
  }
}

}  // namespace

Json job_to_json(const Job& job) {
  Json json = {{"version", kJobVersion}};
  to_json(json, job);
  return json;
}

Job job_from_json(const Json& json, std::string_view origin) {
  Job job;
  try {
    if (const int version = json.value("version", kJobVersion); version > kJobVersion) {
      refuse("{} has format version {}, and this Braise reads up to {}; update Braise", origin, version,
             kJobVersion);
    }
    from_json(json, job);
  } catch (const Json::exception& error) {
    refuse("{} is not a valid job: {}", origin, error.what());
  }
  Problems problems;
  find_lost_fields(json, job_to_json(job), fmt::format("{}: job", origin), problems);
  problems.refuse_if_any();
  return job;
}

std::string run_identity(const Job& job) {
  return job.id.empty() ? hash_hex(job.name + "/" + job.output.run_dir) : job.id;
}

void settle_step_counts(Job& job, int64_t train_rows) {
  const auto steps_for = [&](double epochs) {
    const double steps =
        epochs * static_cast<double>(train_rows) / static_cast<double>(job.batch.global_rows);
    return static_cast<int64_t>(std::clamp(std::ceil(steps - 1e-9), 1.0, 1e15));
  };
  if (job.max_epochs > 0) {
    const int64_t steps = steps_for(job.max_epochs);
    job.max_steps = job.max_steps > 0 ? std::min(job.max_steps, steps) : steps;
  }
  if (job.validation.every_epochs > 0) job.validation.every_steps = steps_for(job.validation.every_epochs);
  if (job.schedule.decay_steps == 0) job.schedule.decay_steps = job.max_steps;
}

}  // namespace braise
