// braise-engine: picks the mode, and turns each kind of failure into an `error` event and an exit status.
#include <ATen/ATen.h>

#include <csignal>
#include <iostream>

#include "base/system/process.h"
#include "engine/batch/rows.h"
#include "engine/checkpoint/export.h"
#include "engine/checkpoint/training_state.h"
#include "engine/decode/requests.h"
#include "engine/kernels/differentiate.h"
#include "engine/train/evaluation.h"
#include "engine/train/startup/hardware.h"
#include "engine/train/startup/launch.h"
#include "engine/train/startup/race.h"
#include "formats/events.h"
#include "job/divergence.h"
#include "job/job.h"
#include "job/precision.h"

namespace braise {
namespace {

constexpr const char* kUsage =
    "usage: braise-engine train|eval|generate job.json|-\n"
    "       braise-engine device\n"
    "       braise-engine export job.json FOLDER [--adapter] [--dtype fp32|bf16] [--base trained|original]";

// The weights of a job that is used and not trained.
class Inference {
 public:
  explicit Inference(Job job)
      : job_(without_training_paths(std::move(job))), hardware_(job_, join_ranks(job_)) {
    job_.compute.precision = inference_precision(job_.compute, hardware_.device().is_cuda());
    hardware_.load_kernels(job_);
    if (!job_.checkpoint.resume_from.empty())
      checkpoint_ = open_checkpoint(job_.checkpoint.resume_from, hardware_.mesh());
    weights_.emplace(job_, checkpoint(), hardware_.target());
  }

  void eval() {
    const auto shards = open_shards(job_.data.validation_shards, job_.model.architecture);
    const std::unique_ptr<Model> model = load();
    const Evaluation result = evaluate(*model, *make_next_token({job_, hardware_.target()}), *shards, job_);
    if (!std::isfinite(result.loss))
      fail("the loss is not finite; the model's weights have diverged or are damaged");
    Json event = {{"loss", result.loss},
                  {"perplexity", std::exp(result.loss)},
                  {"labelled_tokens", result.labelled_tokens},
                  {"rows", result.rows},
                  {"precision", job_.compute.precision}};
    if (!result.loss_by_source.is_null()) event["loss_by_source"] = result.loss_by_source;
    if (job_.objective.rows() == RowKind::kPair) {
      // SimPO's accuracy needs no reference, so it compares any two models.
      Job ranking = job_;
      ranking.objective = {.name = ObjectiveKind::kSimpo, .beta = 1};
      const Evaluation ranked =
          evaluate(*model, *make_objective({ranking, hardware_.target()}), *shards, ranking);
      event.update({{"pairs", ranked.rows}, {"chosen_likelier", ranked.metrics.at("accuracy")}});
    }
    emit("eval", event);
  }

  void generate() { serve_requests(*load(), std::cin); }

  void export_to(const fs::path& folder, const std::vector<std::string>& flags) {
    at::ScalarType dtype = scalar_type(export_precision(job_, job_.compute.precision));
    bool adapter = false;
    bool trained_base = !job_.lora || !job_.lora->quantize_base;
    for (size_t index = 0; index < flags.size(); ++index) {
      const std::string& flag = flags[index];
      const std::string value = flag != "--adapter" && index + 1 < flags.size() ? flags[++index] : "";
      if (flag == "--adapter") {
        adapter = true;
      } else if (flag == "--dtype" && (value == "fp32" || value == "bf16")) {
        dtype = value == "fp32" ? at::kFloat : at::kBFloat16;
      } else if (flag == "--base" && (value == "trained" || value == "original")) {
        trained_base = value == "trained";
      } else {
        refuse("{}", kUsage);
      }
    }
    if (adapter && !job_.lora) refuse("this is not a LoRA run, so it has no adapter to export");
    const TensorReader read = with_frozen_tensors(
        job_, [this](const TensorInfo& tensor) { return read_trained(tensor); }, *weights_, trained_base);
    AtomicDirectory directory(folder);
    if (adapter) {
      write_adapter(directory.staging(), job_, read);
    } else {
      write_model(directory.staging(), job_, read, dtype);
    }
    directory.commit();
    emit("export",
         {{"step", checkpoint_ ? checkpoint_->manifest.progress.step : 0}, {"path", folder.string()}});
  }

 private:
  const OpenCheckpoint* checkpoint() const { return checkpoint_ ? &*checkpoint_ : nullptr; }

  // A run's own job.json names the layout in which it trained, which holds only for as many processes.
  static Job without_training_paths(Job job) {
    if (environment_variable("WORLD_SIZE") != std::to_string(job.parallel.world())) job.parallel = {};
    job.compute.fp8.reset();
    job.compute.fast_paths.clear();
    return job;
  }

  static RankEnvironment join_ranks(const Job& job) {
    if (job.parallel.world() == 1) return {};
    const RankEnvironment environment = RankEnvironment::read(job.parallel.world());
    if (environment.rank > 0) own_reporter = Reporter::kRank;
    return environment;
  }

  std::unique_ptr<Model> load() {
    auto model = std::make_unique<Model>(job_, hardware_.target(), /*training=*/false);
    load_model({*model}, *weights_, checkpoint());
    return model;
  }

  Tensor read_trained(const TensorInfo& tensor) const {
    return checkpoint_ ? read_checkpoint_weight(*checkpoint_, tensor, hardware_.mesh())
                       : weights_->read(tensor, whole_box(tensor.shape));
  }

  Job job_;
  Hardware hardware_;
  std::optional<OpenCheckpoint> checkpoint_;
  std::optional<StoredWeights> weights_;
};

void check_device(Job& job) {
  Hardware hardware(job, RankEnvironment::read(1));
  job.compute.precision = training_precision(job.compute, hardware.device().is_cuda());
  hardware.load_kernels(job);
  emit("device", {{"name", hardware.info().name},
                  {"memory_bytes", hardware.info().memory_bytes},
                  {"gpus", gpu_available() ? at::getNumGPUs() : 0}});
}

void run(const std::vector<std::string>& words, Job& job) {
  const WithoutAutograd no_autograd;
  if (words == std::vector<std::string>{"device"}) return check_device(job);
  if (words == std::vector<std::string>{"race"}) return serve_races(Json::parse(std::cin));
  const bool exporting = words.size() >= 3 && words[0] == "export";
  if (words.size() != 2 && !exporting) refuse("{}", kUsage);
  std::string first_line;
  if (words[1] == "-") std::getline(std::cin, first_line);
  job = job_from_json(words[1] == "-" ? parse_json(first_line, "standard input") : read_json(words[1]),
                      words[1]);
  check_job(job, words[1]);
  if (words[0] == "train") return train(job);
  if (words[0] == "eval") return Inference(job).eval();
  if (words[0] == "generate") return Inference(job).generate();
  job.parallel = {};
  if (exporting) return Inference(job).export_to(words[2], {words.begin() + 3, words.end()});
  refuse("{}", kUsage);
}

std::string memory_advice(const Job& job) {
  std::vector<std::string> advice;
  if (job.batch.micro_rows > 1) {
    advice.push_back(fmt::format("model.train_batch_size={} model.global_batch_size={} (the same training)",
                                 job.batch.micro_rows / 2, job.batch.global_rows));
  }
  if (job.compute.recompute == Recompute::kNone || job.compute.recompute == Recompute::kSelective)
    advice.emplace_back("model.activation_checkpointing=true");
  if (!job.compute.offload_activations) advice.emplace_back("model.offload_activations=true (on a GPU)");
  if (job.parallel.world() > 1 &&
      (job.parallel.sharded != Sharded::kWeights || job.parallel.shard_degree < job.parallel.data())) {
    advice.emplace_back("model.sharding_strategy=full_shard model.shard_degree=null");
  }
  advice.push_back(fmt::format("a model.max_context_width below {}", job.data.row_length));
  if (!job.lora) advice.emplace_back("model.peft.peft_type=lora (trains adapters only)");
  if (!job.lora || !job.lora->quantize_base)
    advice.emplace_back("model.peft.peft_type=qlora_4bit (a 4-bit base)");
  return fmt::format("out of memory. Each of these needs less:\n  - {}", fmt::join(advice, "\n  - "));
}

enum class Cause {
  kTransient,  // A restart may mend it.
  kRepeating,
  kSecondary,  // Another rank has the real cause.
};

[[noreturn]] void report(const std::string& message, Cause cause, int status = kExitFailure) {
  emit("error", {{"message", message},
                 {"secondary", cause == Cause::kSecondary},
                 {"repeats", cause == Cause::kRepeating}});
  fmt::print(stderr, "error: {}\n", message);
  std::_Exit(status);  // Libraries that are still in a collective may hang in their destructors.
}

}  // namespace
}  // namespace braise

int main(int count, char** arguments) {
  using namespace braise;
  // A closed pipe or a file size limit should be an error that we can report, not a death.
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  Job job;
  try {
    run({arguments + 1, arguments + count}, job);
    return 0;
  } catch (const InputError& error) {
    report(error.what(), Cause::kRepeating, kExitBadInput);
  } catch (const Diverged& error) {
    report(error.what(), Cause::kRepeating);
  } catch (const PeerLost& error) {
    report(error.what(), Cause::kSecondary);
  } catch (const c10::OutOfMemoryError&) {
    report(memory_advice(job), Cause::kRepeating);
  } catch (const std::bad_alloc&) {
    report(memory_advice(job), Cause::kRepeating);
  } catch (const c10::Error& error) {
    const std::string message = error.what_without_backtrace();
    if (message.find("can't allocate memory") != std::string::npos)
      report(memory_advice(job), Cause::kRepeating);
    report(message, Cause::kTransient);
  } catch (const std::exception& error) {
    report(error.what(), Cause::kTransient);
  }
}
