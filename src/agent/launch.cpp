// The steps that the nodes take together before the ranks start, and the summary afterwards.
#include "agent/launch.h"

#include <algorithm>

#include "agent/agent.h"
#include "agent/answers/examiner.h"
#include "agent/engine.h"
#include "agent/preparation.h"
#include "base/error.h"
#include "base/strings.h"
#include "base/system/descriptors.h"
#include "base/system/gpu_driver.h"
#include "base/terminal.h"
#include "data/cache/teamwork.h"
#include "formats/exports/outcome.h"
#include "job/parallel/layout.h"
#include "runs/disk_room.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

Json summarize(const Job& job, const Ending& ending) {
  const int64_t step = ending.end.at("step");
  std::string status = ending.end.at("status");
  // A rank may have failed on its way out.
  if (status == "already_finished" && !ending.start.is_null()) status = "finished";
  const fs::path run_dir = job.output.run_dir;
  const auto if_there = [](const fs::path& path) { return fs::exists(path) ? Json(path.string()) : Json(); };
  const Json metrics = last_metrics(run_dir);
  const std::vector<fs::path> checkpoints = list_checkpoints(job.checkpoint.dir);
  std::optional<Outcome> outcome = read_outcome(run_dir);
  if (outcome && (outcome->last_step != step || status == "stopped")) outcome.reset();
  return {{"name", job.name},
          {"status", status},
          {"restarts", ending.restarts},
          {"step", step},
          {"max_steps", ending.start.is_null() ? Json(step) : ending.start.at("max_steps")},
          {"loss", metrics.value("loss", Json())},
          {"val_loss", metrics.value("val_loss", Json())},
          {"outcome", Json(outcome)},
          {"tokens", metrics.value("tokens", Json())},
          {"run_dir", run_dir.string()},
          {"model", if_there(run_dir / kModelLink)},
          {"adapter", if_there(run_dir / kAdapterLink)},
          {"checkpoint", checkpoints.empty() ? Json() : Json(checkpoints.front().string())}};
}

std::string how_to_continue(const Job& job) {
  const std::vector<fs::path> checkpoints = list_checkpoints(job.checkpoint.dir);
  if (checkpoints.empty()) return "The run has no checkpoint yet.";
  return fmt::format("The run can continue from {}.", display_path(checkpoints.front()));
}

std::string describe_layout(const Job& job) {
  const ParallelSpec& layout = job.parallel;
  return fmt::format("{} ranks: data {} x pipeline {} x context {} x tensor {}, shard degree {}{}; {} a step",
                     layout.world(), layout.data(), layout.pipeline, layout.context, layout.tensor,
                     layout.shard_degree,
                     layout.expert > 1 ? fmt::format(", expert degree {}", layout.expert) : "",
                     count_of(job.batch.global_rows, job.objective.row_noun()));
}

// Changes the layout to the nodes that the scheduler gave. The global batch stays, so the training does too.
void fit_to_nodes(Job& job, const NodePlace& place) {
  ParallelSpec& layout = job.parallel;
  if (layout.nodes == place.count) return;
  const ParallelSpec asked = layout;
  const bool shards_over_all = asked.shard_degree > 1 && asked.shard_degree == asked.data() * asked.context;
  layout.nodes = place.count;
  const int64_t copies = std::max<int64_t>(1, layout.data() * layout.context);
  if (shards_over_all) layout.shard_degree = copies;
  while (copies % layout.shard_degree != 0) --layout.shard_degree;
  Problems problems;
  check_layout(job, problems);
  problems.refuse_if_any();
  if (place.rank != 0) return;
  print_warning(fmt::format(
      "the job has {} where the recipe has {}; it trains the same{}", count_of(place.count, "node"),
      asked.nodes,
      layout.shard_degree == asked.shard_degree
          ? ""
          : fmt::format(", at shard degree {} instead of {}", layout.shard_degree, asked.shard_degree)));
}

// trainer.max_time bounds what a submission costs, however often its scheduler starts it.
double seconds_spent_before(const Job& job) {
  if (job.submission.empty() || job.max_seconds <= 0) return 0;
  double seconds = 0;
  // The agent warns of a damaged record.
  const RunRecord record =
      unless_refused([&] { return read_run_record(job.output.run_dir); }).value_or(RunRecord());
  for (const Attempt& attempt : record.attempts) {
    if (attempt.submission == job.submission) seconds += attempt.ended - attempt.started;
  }
  return seconds;
}

// One node's part in a training job. Of the nodes that share a folder, only its leader locks it, writes to it
// or moves things in it.
class Training {
 public:
  explicit Training(Launch& launch)
      : launch_(launch),
        job_(launch.job),
        agent_(job_, launch.place.value_or(NodePlace())),
        nodes_(agent_.nodes()),
        sinks_(launch.sinks) {
    for (MakeSink* make : kSinks) sinks_.push_back(make(job_, nodes_.place(), launch.environment));
    sinks_.push_back(launch.mirror);
    std::erase(sinks_, nullptr);
  }

  Json run() {
    Ending ending;
    try {
      ending = agent_.run([this] { return prepare(); });
    } catch (const std::exception& error) {
      // Until the engine has started it may still refuse the job, and then all is taken back.
      const bool refused = dynamic_cast<const InputError*>(&error) != nullptr;
      if (refused ? !agent_.has_trained() : !agent_.has_started_ranks()) throw;
      if (preparation_) {  // A replacement node may have failed before it prepared anything.
        preparation_->changes().keep();
        try_to_flush();
      }
      const std::string message = fmt::format("{}\n{}", error.what(), how_to_continue(job_));
      if (dynamic_cast<const Interrupted*>(&error) != nullptr) throw Interrupted(message);
      if (refused || dynamic_cast<const LastingFailure*>(&error) != nullptr) throw LastingFailure(message);
      throw std::runtime_error(message);
    }
    preparation_->changes().keep();
    // No node exits before all have flushed, since a scheduler may end the others as soon as one has gone.
    nodes_.together([&] {
      for (const auto& sink : sinks_) sink->flush();
    });
    return summarize(job_, ending);
  }

 private:
  RankProgram prepare() {
    nodes_.together([&] { require_descriptors(job_.parallel.world()); });
    const std::vector<int64_t> checkpoint_leaders = nodes_.find_disk_leaders(job_.checkpoint.dir);
    const bool leads_checkpoints = checkpoint_leaders[nodes_.rank()] == nodes_.rank();
    const bool leads_run = nodes_.find_disk_leaders(job_.output.run_dir)[nodes_.rank()] == nodes_.rank();
    nodes_.together([&] {
      if (leads_run) agent_.lock(job_.output.run_dir);
      if (leads_checkpoints && !(leads_run && is_within(job_.checkpoint.dir, job_.output.run_dir)))
        agent_.lock(job_.checkpoint.dir);
    });
    // A node that has been replaced has only what the mirror has, so all must go back to the same checkpoint.
    nodes_.together([&] {
      if (frozen_) try_to_flush();
    });
    for (bool again = launch_.mirror != nullptr; again;) {
      nodes_.together([&] { again = launch_.mirror->restore(job_, nodes_.place(), leads_checkpoints); });
      again = nodes_.size() > 1 && nodes_.count(again) > 0;
    }
    const bool begun = nodes_.count(frozen_ || ((leads_run || leads_checkpoints) && has_begun(job_))) > 0;
    prepare_job(begun);
    nodes_.together([&] {
      if (nodes_.is_first() && !examiner_) examiner_.emplace(job_, launch_.environment);
    });

    const double share = static_cast<double>(std::ranges::count(checkpoint_leaders, nodes_.rank())) /
                         static_cast<double>(nodes_.size());
    nodes_.together([&] {
      engine_program();  // If it is missing, the earlier run stays in place.
      if (!leads_checkpoints || frozen_) return;
      Job settled = job_;
      settle_step_counts(settled, *rows_);
      check_disk_room(settled, first_step_, share, nodes_.is_first());
    });
    if (!begun) clear_the_way(leads_run || leads_checkpoints);
    // From here on the run is this submission's, and --fresh has acted.
    nodes_.together([&] {
      if (leads_run) preparation_->freeze(job_.output.run_dir);
    });
    frozen_ = true;
    if (nodes_.is_first() && job_.parallel.world() > 1) print_message(describe_layout(job_));
    if (const auto compat = needed_cuda_compat(); compat && job_.compute.accelerator != Accelerator::kCpu)
      print_message(
          fmt::format("The GPU's driver is too old for CUDA 13, so the ranks use {}", compat->string()));
    return program();
  }

  // Node 0 checks what is on disk. The leader of each cache prepares the data with the help of those who
  // share it, and hands them the result.
  void prepare_job(bool begun) {
    const std::vector<int64_t> cache_leaders = nodes_.find_disk_leaders(launch_.cache_dir);
    const int64_t cache_leader = cache_leaders[nodes_.rank()];
    const bool is_due = cache_leader == nodes_.rank() && !rows_;
    nodes_.together([&] {
      if (!preparation_) preparation_.emplace(launch_);
      if (is_due && nodes_.is_first()) preparation_->check_all(begun);
    });
    // A node that replaces another follows what node 0 has settled by now.
    const std::optional<Job> settled = rows_ ? job_ : preparation_->start().continued;
    const Json followed =
        nodes_.exchange(nodes_.is_first() && settled ? job_to_json(*settled) : Json()).front();
    nodes_.together([&] {
      if (is_due && !nodes_.is_first())
        preparation_->follow(followed.is_null() ? std::nullopt
                                                : std::optional(job_from_json(followed, nodes_.name(0))));
    });
    std::optional<DataOrder> order;
    if (is_due) order = {job_, launch_.choices, preparation_->start().continued};
    prepare_in_teams(nodes_, cache_leaders, std::move(order), preparation_->cache());
    nodes_.together([&] {
      if (is_due) rows_ = preparation_->prepare_rows(/*quietly=*/!nodes_.is_first());
    });
    Json own;
    if (cache_leader == nodes_.rank()) own = {{"rows", *rows_}, {"step", preparation_->start().step}};
    // The parts that hold the cache's paths come from its leader. Every other choice is node 0's, and
    // travels as a JSON patch, so that a new kind of choice cannot be left behind.
    constexpr std::array kCachedParts = {"model", "lora", "guide", "data"};
    if (!own.is_null()) {
      Json chosen = job_to_json(job_);
      for (const char* part : kCachedParts) own[part] = std::exchange(chosen[part], launched_job_[part]);
      own["choices"] = Json::diff(launched_job_, chosen);
    }
    const std::vector<Json> all = nodes_.exchange(own);
    first_step_ = all[0].at("step");
    if (nodes_.is_first()) return;
    Json agreed = launched_job_.patch(all[0].at("choices"));
    for (const char* part : kCachedParts) agreed[part] = all[cache_leader].at(part);
    job_ = job_from_json(agreed, nodes_.name(0));
    rows_ = all[cache_leader].at("rows").get<int64_t>();
  }

  void clear_the_way(bool leads_a_folder) {
    const auto move_earlier_run = [&] {
      Changes& changes = preparation_->changes();
      changes.on_undo([] { print_message("The earlier run is back in its place."); });
      print_message(fmt::format("Moved the earlier run to {}", display_path(move_aside(job_, changes))));
    };
    nodes_.together([&] {
      if (!nodes_.is_first()) return;
      if (preparation_->start().moves_aside && !std::exchange(moved_, true)) move_earlier_run();
      if (launch_.starts_over() && launch_.mirror) launch_.mirror->start_over();
    });
    // Node 0 cannot judge the partial checkpoints on other disks, so only --fresh moves those aside.
    nodes_.together([&] {
      if (!nodes_.is_first() && leads_a_folder && launch_.starts_over() && has_earlier_run(job_, true))
        move_earlier_run();
    });
  }

  RankProgram program() {
    // Another host's view of a file that has just been replaced may be stale, so there the job goes by pipe.
    const bool by_pipe = nodes_.size() > 1;
    const fs::path file = by_pipe ? "-" : fs::path(job_.output.run_dir) / kJobFile;
    ProcessSpec process{{engine_program(), "train", file},
                        by_pipe ? json_text(job_to_json(job_)) + "\n" : "",
                        with_cuda_compat(launch_.environment)};
    process.environment["BRAISE_HEARTBEAT_SECONDS"] = "0.5";
    process.environment["BRAISE_LAUNCHED_AT"] = std::to_string(launched_at_);
    RankProgram program{.process = std::move(process), .changes = &preparation_->changes()};
    program.on_event = [this](const Json& event) {
      if (examiner_) examiner_->on_event(event);
      for (const auto& sink : sinks_) sink->on_event(event);
    };
    if (!examiner_ || !(examiner_->has_prompts() || job_.objective.grpo)) return program;
    if (examiner_->has_prompts()) program.process.environment["BRAISE_AGENT_HAS_PROMPTS"] = "1";
    program.process.environment["BRAISE_AGENT_SCORES"] = "1";
    program.process.takes_more_input = true;
    program.more_input = [&examiner = *examiner_] { return examiner.more_input(); };
    program.before_attempt = [&examiner = *examiner_] { examiner.reset(); };
    return program;
  }

  void try_to_flush() {
    for (const auto& sink : sinks_) {
      try {
        sink->flush();
      } catch (const std::exception& error) {
        print_warning(error.what());
      }
    }
  }

  Launch& launch_;
  Job& job_;
  Agent agent_;
  Nodes& nodes_;
  std::optional<Preparation> preparation_;
  std::optional<Examiner> examiner_;  // On node 0.
  std::vector<std::shared_ptr<EventSink>> sinks_;
  const Json launched_job_ = job_to_json(job_);  // Before any choice was made for it.
  double launched_at_ = seconds_since_1970() - (nodes_.is_first() ? seconds_spent_before(job_) : 0);
  int64_t first_step_ = 0;
  // What need not be done again when the nodes gather once more.
  std::optional<int64_t> rows_;
  bool moved_ = false;
  bool frozen_ = false;
};

// `job` is the one that `preparation` fills in.
void check_inputs(Preparation& preparation, const Job& job) {
  preparation.check_all(/*begun=*/false);
  preparation.prepare_rows(/*quietly=*/false);
  if (job.validation.reward || job.objective.grpo) const Examiner checks_the_records(job, {});
}

}  // namespace

std::vector<fs::path> write_launch_files(Launch launch) {
  if (launch.starts_over() && can_be_continued(launch.job)) {
    refuse(
        "--dry-run moves nothing aside, so in spite of {} an engine given this job would continue from {}. "
        "Pick another run.name, or move the earlier run and its checkpoints away yourself",
        launch.fresh ? "--fresh" : "exp_manager.resume_if_exists=false",
        display_path(launch.job.checkpoint.dir));
  }
  Preparation preparation(launch);
  check_inputs(preparation, launch.job);
  if (!can_be_continued(launch.job)) launch.job.id.clear();  // So that a dry run repeats.
  std::vector<fs::path> files = preparation.freeze(fs::path(launch.job.output.run_dir) / kDryRunFolder);
  preparation.changes().keep();
  return files;
}

void check_launch(Launch launch) {
  Preparation preparation(launch);
  check_inputs(preparation, launch.job);
  preparation.changes().keep();
}

Json run_launch(Launch launch) {
  if (launch.place) {
    fit_to_nodes(launch.job, *launch.place);
  } else if (launch.job.parallel.nodes > 1) {
    refuse(
        "trainer.num_nodes is {}, and cluster=local starts ranks only on this machine. Choose another "
        "cluster, set trainer.num_nodes=1, or add --dry-run to write the job for a launcher of your own",
        launch.job.parallel.nodes);
  }
  return Training(launch).run();
}

}  // namespace braise
