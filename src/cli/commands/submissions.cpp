// The commands on submitted jobs: `jobs`, `status`, `logs`, `cancel`, `node` and `train`.
#include <set>

#include "base/error.h"
#include "base/files.h"
#include "base/folders.h"
#include "base/strings.h"
#include "base/terminal.h"
#include "cli/command.h"
#include "cluster/records.h"
#include "cluster/sagemaker/sagemaker.h"
#include "formats/aws/opt_ml.h"
#include "report/chart.h"
#include "runs/attempts.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

constexpr int64_t kUsualListLength = 20;
constexpr const char* kJobHelp =
    "\nJOB is an id, a name, the scheduler's id, or a run's folder. Without it, your newest job is meant.";

SubmissionRecord named_job(const Invocation& invocation) {
  if (invocation.words.size() > 1) refuse("name one job; `braise jobs` lists them");
  return find_record(invocation.words.empty() ? "" : invocation.words[0]);
}

// A job that waits has not touched the run's folder, so what is there is an earlier job's.
Json job_json(const SubmissionRecord& record, const SubmissionStatus& status) {
  const bool has_run =
      !record.run_dir.empty() && (status.state != SubmissionState::kPending || status.restarts > 0);
  const Json metrics = has_run ? last_metrics(record.run_dir) : Json::object();
  return {{"id", record.id},
          {"name", record.name},
          {"cluster", record.cluster_type},
          {"scheduler_id", text_or_null(record.receipt.scheduler_id)},
          {"state", state_name(status.state)},
          {"detail", text_or_null(status.detail)},
          {"exit_status", status.exit_status ? Json(*status.exit_status) : Json()},
          {"created", record.created},
          {"nodes", record.nodes},
          {"step", metrics.value("step", Json())},
          {"loss", metrics.value("loss", Json())},
          {"tokens_per_second", metrics.value("tokens_per_second", Json())},
          {"run_dir", text_or_null(record.run_dir)},
          {"launch_dir", text_or_null(record.folder)}};
}

int list_jobs(const Invocation& invocation) {
  if (!invocation.words.empty())
    refuse("`braise jobs` lists all of them; `braise status {}` shows one", invocation.words[0]);
  Json rows = Json::array();
  std::set<std::string> written_by_later_jobs;
  for (SubmissionRecord& record : list_records()) {
    if (record.end && std::ssize(rows) >= kUsualListLength && !invocation.has("--all")) continue;
    SubmissionStatus status;
    try {
      status = record.end ? *record.end : current_status(record);
      if (status.state == SubmissionState::kUnknown && !record.folder.empty() && !is_present(record.folder))
        continue;
    } catch (const std::exception& error) {  // One cluster that is out of reach must not hide the others.
      status.detail = error.what();
      print_warning(fmt::format("no state for {}: {}", record.id, error.what()));
    }
    Json row = job_json(record, status);
    if (!row["step"].is_null() && !written_by_later_jobs.insert(record.run_dir).second && record.end) {
      for (const char* key : {"step", "loss", "tokens_per_second"}) row[key] = nullptr;
    }
    rows.push_back(std::move(row));
  }
  if (invocation.has("--json")) {
    print_json(rows);
  } else if (rows.empty()) {
    print_message("You have no jobs yet; `braise run` starts one.");
  } else {
    print_table({"id", "cluster", "state", "step", "loss", "created", "name"}, rows,
                {"ID", "CLUSTER", "STATE", "STEP", "LOSS", "CREATED", "NAME"});
  }
  return 0;
}

void print_status(const Json& fields, const RunRecord& run) {
  std::string text = fmt::format("{} is {}\n", table_cell(fields["name"]), table_cell(fields["state"]));
  const auto add = [&](const char* label, const std::string& value) {
    text += fmt::format("  {:<14}{}\n", label, value);
  };
  if (!fields["detail"].is_null()) add("because", table_cell(fields["detail"]));
  if (fields["exit_status"].is_number() && fields["exit_status"] != 0)
    add("exit status", table_cell(fields["exit_status"]));
  add("job", fmt::format("{}, created {}", table_cell(fields["id"]), table_cell(fields["created"])));
  add("cluster", fmt::format("{}{}, {}", table_cell(fields["cluster"]),
                             fields["scheduler_id"].is_null() ? "" : " " + table_cell(fields["scheduler_id"]),
                             count_of(fields["nodes"], "node")));
  if (!fields["step"].is_null())
    add("step", fmt::format("{}, loss {}", table_cell(fields["step"]), table_cell(fields["loss"])));
  if (fields["requeues"] != 0) add("requeues", table_cell(fields["requeues"]));
  if (!fields["run_dir"].is_null()) add("run", display_path(table_cell(fields["run_dir"])));
  if (!fields["launch_dir"].is_null()) add("launch files", display_path(table_cell(fields["launch_dir"])));
  for (const std::string& line : describe(run)) text += line + "\n";
  print_result(text);
  if (fields["step"].is_null()) return;
  const std::string refusal = refusal_of([&] {
    const History history = read_history(fields["run_dir"].get<std::string>());
    const char* field = history.of("reward").empty() ? "loss" : "reward";
    print_result(plot_in_text(field, history.of(field)));
  });
  if (!refusal.empty()) print_warning("no plot: " + refusal);
}

int show_job(const Invocation& invocation) {
  SubmissionRecord record = named_job(invocation);
  const SubmissionStatus status = current_status(record);
  const RunRecord run = record.run_dir.empty() ? RunRecord() : read_run_record(record.run_dir);
  Json document = job_json(record, status);
  document["requeues"] = status.restarts;
  document.update(run_record_json(run));
  if (invocation.has("--json")) {
    print_json(document);
  } else {
    print_status(document, run);
  }
  return 0;
}

int show_logs(const Invocation& invocation) {
  SubmissionRecord record = named_job(invocation);
  LogRequest request{.follow = invocation.has("--follow")};
  if (invocation.has("--tail")) request.tail = invocation.integer("--tail", 0, 0);
  const bool as_json = invocation.has("--json");
  bool any = false;
  std::string pending;  // Whole lines go out, so that no character is cut in two.
  make_backend(record.cluster_type)->logs(record, request, [&](std::string_view piece) {
    any = true;
    pending += piece;
    const size_t whole = as_json ? 0 : pending.find_last_of("\r\n") + 1;
    if (whole > 0) print_result(std::string_view(pending).substr(0, whole));
    pending.erase(0, whole);
  });
  invocation.print({{"id", record.id}, {"name", record.name}, {"log", pending}}, pending);
  if (!any && !request.tail)
    print_message(
        fmt::format("{} has no log; it is {}.", record.name, state_name(current_status(record).state)));
  return 0;
}

// A name may stand for several jobs, and the newest may have ended while an older one still costs money.
SubmissionRecord job_to_cancel(const Invocation& invocation) {
  SubmissionRecord newest = named_job(invocation);
  const std::string& word = invocation.words[0];
  if (word == newest.id || word == newest.receipt.scheduler_id || !has_ended(current_status(newest).state))
    return newest;
  for (SubmissionRecord& other : list_records()) {
    const bool matches =
        other.name == word || (!other.run_dir.empty() && other.run_dir == absolute_path(word));
    if (matches && !other.end && !has_ended(current_status(other).state)) return other;
  }
  return newest;
}

int cancel_job(const Invocation& invocation) {
  if (invocation.words.size() != 1 || invocation.words[0].empty())
    refuse("name the job to cancel; `braise jobs` lists them");
  SubmissionRecord record = job_to_cancel(invocation);
  const SubmissionStatus before = current_status(record);
  if (before.state == SubmissionState::kUnknown) fail("cannot cancel {}: {}", record.name, before.detail);
  const bool cancels = !has_ended(before.state);
  if (cancels) make_backend(record.cluster_type)->cancel(record);
  invocation.print({{"id", record.id},
                    {"name", record.name},
                    {"cancelled", cancels},
                    {"state_before", state_name(before.state)}},
                   cancels ? fmt::format("Cancelled {} ({}).\n", record.name, record.id)
                           : fmt::format("{} ({}) has already ended: it is {}.\n", record.name, record.id,
                                         state_name(before.state)));
  return 0;
}

int be_node(const Invocation& invocation) {
  if (invocation.words.size() != 1) refuse("`braise node` takes one folder of launch files");
  const int status = run_node(invocation.words[0]);
  if (invocation.has("--json")) print_json({{"exit_status", status}});
  return status;
}

int be_container(const Invocation& invocation) {
  if (!invocation.words.empty() || !fs::exists(opt_ml::kResourceConfig))
    refuse("`braise train` is what SageMaker runs in a container; to train a model, use `braise run RECIPE`");
  return run_container();
}

}  // namespace

std::vector<Command> job_commands() {
  return {
      {"jobs",
       "",
       "List your jobs on every cluster, newest first",
       {{"--all", "", "Also those that ended before the newest 20"}},
       list_jobs},
      {"status", "[JOB]", std::string("Show a job's state, progress and restarts") + kJobHelp, {}, show_job},
      {"logs",
       "[JOB]",
       std::string("Print a job's log") + kJobHelp,
       {{"--follow", "", "Go on printing until the job ends", "-f"},
        {"--tail", "N", "Start N lines before the end"}},
       show_logs},
      {"cancel",
       "JOB",
       "Stop a job; a recipe saves first\nJOB is an id, a name, the scheduler's id, or a run's folder.",
       {},
       cancel_job}};
}

std::vector<Command> node_commands() {
  return {
      {"node",
       "SUBMISSION",
       "Do one node's part of a submitted job; schedulers run this\n"
       "SUBMISSION is the folder of launch files. NODE_RANK, NNODES, MASTER_ADDR and MASTER_PORT give the "
       "node's place.",
       {},
       be_node},
      {"train",
       "",
       "The entry point of a SageMaker training container\nTo train a model, use `braise run`.",
       {},
       be_container}};
}

}  // namespace braise
