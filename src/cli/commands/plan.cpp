// `braise plan`: shows a job's predicted memory, traffic, speed and cost, and better layouts.
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "arch/tensors.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/command.h"
#include "cli/planned_data.h"
#include "cli/recipe_commands.h"

namespace braise {
namespace {

using Words = std::vector<std::string>;

constexpr int64_t kLayoutsShown = 5;

int64_t whole(double value) {
  return std::llround(value);
}

Json memory_json(const Memory& memory) {
  Json json = {{"weights", whole(memory.weights)},
               {"gradients", whole(memory.gradients)},
               {"optimizer", whole(memory.optimizer)},
               {"activations", whole(memory.activations)},
               {"other", whole(memory.other)}};
  int64_t total = 0;
  for (const Json& part : json) total += part.get<int64_t>();
  json["total"] = total;
  return json;
}

Json range(double low, double high) {
  return {{"low", low}, {"high", high}};
}

// The ranges are null if the machine's speed, the run's length or the price is unknown.
Json estimate_json(const Job& job, const Machine& machine, const StepTime& time, double hourly_price) {
  Json json = {{"tokens_per_second", nullptr},
               {"step_seconds", nullptr},
               {"duration_seconds", nullptr},
               {"cost", nullptr}};
  if (machine.peak_flops == 0) return json;
  const auto tokens = static_cast<double>(step_documents(job) * job.data.row_length);
  const auto times = [&](double factor) {
    return range(time.fastest_seconds * factor, time.slowest_seconds * factor);
  };
  const auto steps = static_cast<double>(job.max_steps);
  json["tokens_per_second"] = range(tokens / time.slowest_seconds, tokens / time.fastest_seconds);
  json["step_seconds"] = times(1);
  if (steps > 0) json["duration_seconds"] = times(steps);
  if (steps > 0 && hourly_price > 0)
    json["cost"] = times(steps / 3600 * hourly_price * static_cast<double>(job.parallel.nodes));
  return json;
}

std::string span(const Json& ends, const std::function<std::string(double)>& show) {
  return fmt::format("{} to {}", show(ends["low"]), show(ends["high"]));
}

std::string rounded_count(double value) {
  const double unit = std::pow(10, std::max(0.0, std::floor(std::log10(value)) - 2));
  return format_count(whole(std::round(value / unit) * unit));
}

class Plan {
 public:
  Plan(const LoadedRecipe& loaded, const PlannedData& data, double hourly_price)
      : loaded_(loaded),
        machine_(machine_to_plan_for(loaded)),
        job_(using_spare_memory(loaded.job, machine_)),
        price_(hourly_price),
        holdings_(measure_holdings(job_)),
        layer_(layer_memory(job_, value_bytes(job_, machine_), machine_.accelerated)),
        predicted_(predict(job_, machine_, holdings_, layer_)),
        mean_(data.mean),
        timed_(with_mean_rows(job_, mean_)),
        has_read_data_(mean_.tokens > 0),
        time_(estimate_mean_step(job_, mean_, machine_, holdings_, predicted_.recompute)),
        parameters_(count_parameters(describe_model(job_.model.architecture, job_.lora))),
        assumptions_(speed_assumptions(job_, machine_)) {
    if (has_read_data_)
      assumptions_.front() = fmt::format(
          "Time is for rows of the data's mean, {} tokens, {:.0f}% of them learned. Memory is for full rows.",
          format_count(timed_.data.row_length), 100 * mean_.labelled_share);
    if (!data.assumption.empty()) assumptions_.push_back(data.assumption);
    if (!fits()) remedies_.emplace(loaded.job, machine_);
    if (loaded.meant_instance.chip == Chip::kTrainium)
      assumptions_.emplace_back(
          "On Trainium AWS's own trainer runs; these are the figures of Braise's engine in that layout.");
  }

  // `resets` are overrides that the job was loaded with, and that the user did not give.
  void search(int64_t most, const Words& resets) {
    resets_ = resets;
    layouts_ = search_layouts(loaded_.job, machine_, mean_);
    shrinks_ = layouts_->empty();
    if (shrinks_) layouts_ = fit_with_smaller_optimizer(loaded_.job, machine_, mean_);
    if (std::ssize(*layouts_) > most) layouts_->resize(most);
  }

  Json json() const {
    Json traffic = Json::object();
    for (const Traffic& along : time_.traffic) traffic[along.axis] = whole(along.bytes);
    const std::optional<Candidate> fewest = remedies_ ? remedies_->fewest : std::nullopt;
    Json smaller = Json::array();
    for (const Candidate& found : remedies_ ? remedies_->smaller_optimizers : std::vector<Candidate>())
      smaller.push_back({{"overrides", overrides(found)}});
    Json json = {{"parameters", parameters_.total},
                 {"trainable_parameters", parameters_.trainable},
                 {"world_size", job_.parallel.world()},
                 {"data_parallel", job_.parallel.data()},
                 {"global_batch_size", job_.batch.global_rows},
                 {"micro_batches", RankLoad(job_).micro_batches},
                 {"tokens_per_step", step_documents(job_) * job_.data.row_length},
                 {"hardware", machine_.name},
                 {"device_memory_bytes", whole(machine_.memory_bytes)},
                 {"memory_bytes", memory_json(predicted_.memory)},
                 {"recompute", predicted_.recompute},
                 {"fits", fits()},
                 {"fewest_nodes",
                  fewest ? Json{{"nodes", fewest->layout.nodes}, {"overrides", overrides(*fewest)}} : Json()},
                 {"smaller_optimizers", smaller},
                 {"host_memory_bytes", whole(host_bytes())},
                 {"checkpoint_bytes", whole(checkpoint_bytes(job_))},
                 {"sent_bytes_per_step", traffic},
                 {"estimate", estimate_json(timed_, machine_, time_, price_)},
                 {"assumptions", assumptions_}};
    if (!layouts_) return json;
    json["layouts"] = Json::array();
    for (const Candidate& found : *layouts_) {
      json["layouts"].push_back({{"overrides", overrides(found)},
                                 {"memory_bytes", memory_json(found.memory)},
                                 {"estimate", estimate_json(timed_, machine_, found.time, price_)}});
    }
    return json;
  }

  std::string text() const {
    std::string text = arithmetic_text() + "\nMemory of the fullest rank\n" + memory_table(predicted_.memory);
    if (predicted_.memory.activations == 0)
      text += "  That peak is between passes, as when the weights load.\n";
    text += fmt::format("  It {} the {} that a rank has.\n", fits() ? "fits in" : "DOES NOT FIT in",
                        gigabytes(machine_.memory_bytes));
    if (host_bytes() > 0)
      text += fmt::format("  The optimizer takes {} of each node's own memory.\n", gigabytes(host_bytes()));
    if (remedies_) {
      const Words advice = remedies_->describe([&](const Candidate& found) { return overrides(found); });
      text += fmt::format("  {}\n", fmt::join(advice, "\n  "));
    }
    if (!time_.traffic.empty()) text += "\nSent by each rank in a step\n";
    for (const Traffic& along : time_.traffic) {
      text += fmt::format("  {:<14}{:>10}{}\n", along.axis, gigabytes(along.bytes),
                          along.crosses_nodes ? "  between nodes" : "");
    }
    return text + estimate_text() + (layouts_ ? layouts_text(*layouts_) : "");
  }

 private:
  bool fits() const { return predicted_.memory.total() <= machine_.memory_bytes; }

  double host_bytes() const { return predicted_.host_bytes * static_cast<double>(job_.parallel.devices); }

  Words overrides(const Candidate& candidate) const {
    Words words = overrides_for(candidate, loaded_);
    for (const std::string& reset : resets_) {
      const std::string key = reset.substr(0, reset.find('=') + 1);
      if (std::ranges::none_of(words, [&](const std::string& word) { return word.starts_with(key); }))
        words.push_back(reset);
    }
    return words;
  }

  std::string arithmetic_text() const {
    const ParallelSpec& layout = job_.parallel;
    const RankLoad load(job_);
    std::string text = fmt::format("{} on {} x {}\n", job_.name, layout.nodes, machine_.name);
    text +=
        fmt::format("  parameters    {}{}\n", format_count(parameters_.total),
                    job_.lora ? fmt::format(", of which {} train", format_count(parameters_.trainable)) : "");
    text += fmt::format(
        "  ranks         {} = data {} x pipeline {} x context {} x tensor {}; shard degree {}{}\n",
        layout.world(), layout.data(), layout.pipeline, layout.context, layout.tensor, layout.shard_degree,
        layout.expert > 1 ? fmt::format(", expert degree {}", layout.expert) : "");
    if (job_.objective.rows() != RowKind::kDocuments)
      text += fmt::format("  a batch       {}, with a row for each answer\n",
                          count_of(job_.batch.global_rows, job_.objective.row_noun()));
    text += fmt::format("  a step        {} rows x {} = {} tokens; each rank takes {} micro-batch{} of {}\n",
                        format_count(step_documents(job_)), format_count(job_.data.row_length),
                        format_count(step_documents(job_) * job_.data.row_length), load.micro_batches,
                        load.micro_batches == 1 ? "" : "es", load.micro_rows);
    text += fmt::format("  recompute     {}{}{}\n", describe(predicted_.recompute, job_.model.architecture),
                        layout.pipeline > 1 ? " on the fullest stage" : "",
                        job_.compute.recompute == Recompute::kAuto ? ", if all its memory is free" : "");
    return text + fmt::format("  a checkpoint  {}\n", gigabytes(checkpoint_bytes(job_)));
  }

  std::string estimate_text() const {
    const Json estimate = estimate_json(timed_, machine_, time_, price_);
    if (estimate["step_seconds"].is_null())
      return "\nThe speed of this device is not known, so there is no estimate of time.\n";
    std::string text = fmt::format("\nEstimate, not a measurement\n  tokens/s      {}\n",
                                   span(estimate["tokens_per_second"], rounded_count));
    if (estimate["duration_seconds"].is_null()) {
      text += fmt::format(
          "  duration      depends on the data; {}set trainer.max_steps to see it, and the cost\n",
          job_.data.train.empty() ? "name that, or " : "");
    } else {
      text += fmt::format(
          "  duration      {} for {}{} steps\n", span(estimate["duration_seconds"], format_duration),
          job_.max_epochs > 0 && !has_read_data_ ? "at most " : "", format_count(job_.max_steps));
      const auto money = [](double cost) {
        return cost < 1000 ? fmt::format("{:.2f}", cost) : rounded_count(cost);
      };
      text += fmt::format("  cost          {}\n", price_ > 0 ? span(estimate["cost"], money)
                                                             : "add --price, a node's price for an hour");
    }
    return text + fmt::format("  - {}\n", fmt::join(assumptions_, "\n  - "));
  }

  std::string layouts_text(const std::vector<Candidate>& layouts) const {
    if (layouts.empty()) return "\nNo layout fits on these nodes with room to spare.\n";
    std::string text = shrinks_ ? "\nLayouts with a smaller optimizer, from the least change to the most\n"
                                : "\nThe best layouts at this global batch, by the estimate\n";
    for (const Candidate& found : layouts) {
      const Json speed = estimate_json(timed_, machine_, found.time, price_)["tokens_per_second"];
      text +=
          fmt::format("  {}{}\n    {}\n", speed.is_null() ? "" : span(speed, rounded_count) + " tokens/s in ",
                      gigabytes(found.memory.total()), fmt::join(overrides(found), " "));
    }
    return text;
  }

  const LoadedRecipe& loaded_;
  Machine machine_;
  Job job_;
  double price_;
  Holdings holdings_;
  LayerMemory layer_;
  Prediction predicted_;
  MeanRows mean_;
  Job timed_;  // With rows as long as the data's are.
  bool has_read_data_;
  StepTime time_;
  ParameterCount parameters_;
  std::vector<std::string> assumptions_;
  std::optional<Remedies> remedies_;
  std::optional<std::vector<Candidate>> layouts_;
  bool shrinks_ = false;  // No layout fits as it is.
  Words resets_;
};

// A search replaces the layout, so one that was written for other nodes must not stop it. Returns the job,
// and the overrides that set that layout aside.
std::pair<LoadedRecipe, Words> load_for_search(const RecipeArguments& arguments) {
  const Words all_resets = {"model.shard_degree=null", "model.pipeline_model_parallel_degree=1",
                            "model.context_parallel_degree=1", "model.expert_model_parallel_degree=1",
                            "model.tensor_model_parallel_degree=1"};
  try {
    return {load_for_planning(arguments), {}};
  } catch (const InputError&) {
    for (const Words& resets : {Words{all_resets.front()}, all_resets}) {
      RecipeArguments changed = arguments;
      changed.words.insert(changed.words.end(), resets.begin(), resets.end());
      const auto loaded = unless_refused([&] { return load_for_planning(changed); });
      if (!loaded) continue;
      print_warning(fmt::format("the recipe's layout does not suit these nodes, so the plan is for {}",
                                fmt::join(resets, " ")));
      return {*loaded, resets};
    }
    throw;  // The first refusal is the one about what the user wrote.
  }
}

int plan(const Invocation& invocation) {
  const double price = invocation.number("--price", 0, 0);
  const int64_t most = invocation.integer("--limit", kLayoutsShown, 1);
  const RecipeArguments arguments = recipe_arguments(invocation);
  const bool searches = invocation.has("--auto");
  auto [loaded, resets] =
      searches ? load_for_search(arguments) : std::pair(load_for_planning(arguments), Words());
  const PlannedData data = settle_from_data(loaded);
  if (data.mean.tokens > 0) warn_of_ranks_without_rows(loaded.job);
  Plan plan(loaded, data, price);
  if (searches) plan.search(most, resets);
  invocation.print(plan.json(), plan.text());
  return 0;
}

}  // namespace

Command plan_command() {
  return {"plan", "RECIPE [OVERRIDE...]",
          "Predict a job's memory, traffic, speed and cost before it is queued\n"
          "It needs no data, but counts any that is small and at hand. instance_type=NAME picks the "
          "hardware; a recipe for one machine is planned for "
          "this one.",
          with_recipe_options(
              {{"--auto", "", "Search degrees, micro-batch and recompute at the same global batch"},
               {"--limit", "N", "How many layouts --auto shows (default: 5)"},
               {"--price", "AMOUNT", "What one node costs for an hour"}}),
          plan};
}

}  // namespace braise
