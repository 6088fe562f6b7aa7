// The steps of submitting that all back ends share, such as pinning the program and the commit.
#include "cluster/submit.h"

#include <unistd.h>

#include "agent/nodes/node_place.h"
#include "base/strings.h"
#include "base/system/installation.h"
#include "base/system/process.h"
#include "base/terminal.h"
#include "cluster/client.h"
#include "cluster/node_scripts.h"
#include "cluster/records.h"
#include "hydra/scalars.h"
#include "hydra/yaml.h"
#include "runs/run_folder.h"

namespace braise {
namespace {

void check_variables(const Submission& submission, Problems& problems) {
  std::vector<std::string> names = submission.secret_names;
  for (const auto& [name, value] : submission.environment) names.push_back(name);
  for (const std::string& name : names) {
    if (name.empty() || !has_only(name, "_") || std::isdigit(name[0]) != 0) {
      problems.add("env_vars has the name '{}', which a shell cannot export; use letters, digits and _",
                   name);
    } else if (name == "NODE_RANK" || name == "NNODES" || name == "MASTER_ADDR") {
      problems.add("env_vars.{} would hide the node's place in the job, which Braise sets; leave it out",
                   name);
    }
  }
}

// Whether the nearest folder of `path` that exists lets us write.
bool can_create(fs::path path) {
  while (!is_present(path) && path.has_relative_path()) path = path.parent_path();
  std::error_code unreadable;
  return fs::is_directory(path, unreadable) && ::access(path.c_str(), W_OK) == 0;
}

fs::path choose_folder(const Submission& submission) {
  fs::path results = submission.results_dir;
  // It may well be a folder that only the cluster has.
  if (!nodes_share_our_files(submission.cluster.type) && !can_create(results))
    results = fs::absolute("results");
  std::string stamp = submission.created;
  std::erase_if(stamp, [](char letter) { return letter == '-' || letter == ':' || letter == 'Z'; });
  std::ranges::replace(stamp, 'T', '-');
  return results / submission.name / kSubmissionsFolder / (stamp + "-" + submission.id);
}

fs::path pinned_program(const Submission& submission) {
  return fs::path(submission.folder) / "bin" / "braise";
}

// A checkout may be rebuilt while its job waits, so the job keeps links to the programs as they are now. An
// installed release finds its libraries beside itself, and stays where it is.
std::string choose_program(const Submission& submission, bool dry_run) {
  if (!submission.program.empty()) return submission.program;
  if (!nodes_share_our_files(submission.cluster.type)) return "braise";
  const bool is_built_here = is_present(program_folder().parent_path() / "CMakeCache.txt");
  const bool waits = submission.cluster.type != "local" && submission.kind != Workload::Kind::kCommand;
  return is_built_here && waits && !dry_run ? pinned_program(submission) : program_folder() / "braise";
}

void pin_programs(const fs::path& folder) {
  fs::create_directories(folder);
  for (const auto& entry : fs::directory_iterator(program_folder())) {
    const fs::path name = entry.path().filename();
    if (!name.string().starts_with("braise") || !entry.is_regular_file()) continue;
    std::error_code other_disk;
    fs::create_hard_link(entry.path(), folder / name, other_disk);
    if (other_disk) fs::copy_file(entry.path(), folder / name);
  }
}

// So that every node, at every restart, gets the code that the branch had when the job was submitted.
void pin_commit(Submission& submission, const SecretValues& secrets) {
  GitSpec& git = submission.git;
  const bool runs_in_place = !git.is_remote() && git.branch.empty();
  if (git.repository.empty() || !git.commit.empty() || runs_in_place) return;
  if (!git.is_remote() && !nodes_share_our_files(submission.cluster.type)) return;
  ClientCall call{.arguments = git_options(submission), .environment = secrets};
  call.environment["GIT_TERMINAL_PROMPT"] = "0";
  call.arguments.insert(call.arguments.begin(), "git");
  call.arguments.insert(call.arguments.end(), {"ls-remote", "--", git.repository});
  if (git.branch.empty()) {
    call.arguments.emplace_back("HEAD");
  } else {
    call.arguments.insert(call.arguments.end(), {"refs/heads/" + git.branch, "refs/tags/" + git.branch});
  }
  const ClientResult result =
      find_program("git") ? run_client(call) : ClientResult{1, "", "git is not on PATH"};
  if (result.status != 0) {
    return print_warning(fmt::format(
        "cannot reach {} from here, so each node takes the commit that it finds; git.commit fixes one. {}",
        git.repository, result.message()));
  }
  if (result.output.empty())
    refuse("git.branch is {}, but {} has no such branch or tag", git.branch, git.repository);
  git.commit = result.output.substr(0, result.output.find('\t'));
}

void warn_of_what_is_unchecked(const LoadedRecipe& loaded, bool dry_run) {
  for (const std::string& note : loaded.unchecked) print_warning("not checked until the job starts: " + note);
  const Workload& workload = loaded.workload;
  if (!loaded.unchecked.empty() || workload.kind != Workload::Kind::kRecipe) return;
  if (!nodes_share_our_files(workload.cluster.type)) {
    print_message(
        "The data, the weights and any earlier run are checked when the job starts, inside the cluster.");
  } else if (dry_run) {
    print_message(
        "The data, the weights and any earlier run are checked when the job is submitted, and not by a dry "
        "run.");
  }
}

void warn_of_needs(const std::vector<Need>& needs) {
  if (needs.empty()) return;
  std::string text = "the launch files are not ready to submit, and may hold placeholders. Still needed:";
  for (const Need& need : needs) text += fmt::format("\n  - {}", need.message);
  print_warning(text);
}

}  // namespace

Submission make_submission(LoadedRecipe& loaded, const SubmitOptions& options) {
  const auto backend = make_backend(loaded.workload.cluster.type);
  if (!options.dry_run && loaded.workload.nodes > 1 && !backend->draws_job_secret() &&
      loaded.workload.kind == Workload::Kind::kRecipe) {
    loaded.secrets[kJobSecretVariable] = random_hex();
    loaded.workload.secret_names.emplace_back(kJobSecretVariable);
  }
  Submission submission{loaded.workload};
  give_identity(submission.id, submission.created);
  submission.braise_version = kVersion;
  submission.fresh = options.fresh;
  submission.folder = choose_folder(submission);
  submission.program = choose_program(submission, options.dry_run);
  Problems problems;
  if (nodes_share_our_files(submission.cluster.type)) submission.work_dir = fs::current_path();
  if (find_invalid_utf8(submission.folder + submission.work_dir) != std::string::npos)
    problems.add(
        "the path of the working folder is not UTF-8, so it cannot be handed to a node; work from another");
  if (!can_create(submission.folder))
    problems.add("cannot write the launch files to {}; set base_results_dir to a folder of yours",
                 submission.folder);
  if (options.fresh && submission.kind != Workload::Kind::kRecipe)
    problems.add(
        "--fresh moves aside what Braise's engine wrote, and this job runs other code; leave it out");
  check_variables(submission, problems);
  std::vector<std::string> warnings;
  backend->check_secrets(loaded.secrets, problems, warnings);
  backend->check(submission, problems, warnings);
  for (const Need& need : submission.needs) {
    if (!options.dry_run) problems.add("{}", need.message);
  }
  problems.refuse_if_any();
  warn_of_what_is_unchecked(loaded, options.dry_run);
  for (const std::string& warning : warnings) print_warning(warning);
  backend->inspect(submission, options.dry_run);
  warn_of_needs(submission.needs);
  if (!options.dry_run) pin_commit(submission, loaded.secrets);
  return submission;
}

std::vector<fs::path> write_submission(const Submission& submission) {
  std::vector<SubmissionFile> files = make_backend(submission.cluster.type)->render(submission);
  std::ranges::move(node_files(submission), std::back_inserter(files));
  if (submission.kind == Workload::Kind::kRecipe)
    files.push_back({"recipe.yaml", to_yaml(submission.configuration)});
  const fs::path folder = submission.folder;
  fs::create_directories(folder);
  std::vector<fs::path> paths;
  for (const auto& [name, text, executable] : files) {
    paths.push_back(folder / name);
    write_file(paths.back(), text);
    if (executable)
      fs::permissions(paths.back(), fs::perms::owner_exec | fs::perms::group_exec, fs::perm_options::add);
  }
  if (submission.program == pinned_program(submission)) pin_programs(folder / "bin");
  return paths;
}

Json dry_run_json(const std::vector<fs::path>& files, const std::vector<Need>& needs) {
  Json json = {{"files", std::vector<std::string>(files.begin(), files.end())}, {"needs", Json::array()}};
  for (const auto& [key, message] : needs) json["needs"].push_back({{"key", key}, {"message", message}});
  return json;
}

SubmissionRecord submit(const Submission& submission, const SecretValues& secrets) {
  write_submission(submission);
  SubmissionRecord record{.id = submission.id,
                          .name = submission.name,
                          .cluster_type = submission.cluster.type,
                          .created = submission.created,
                          .folder = submission.folder,
                          .run_dir = nodes_share_our_files(submission.cluster.type) ? submission.run_dir : "",
                          .nodes = submission.nodes,
                          .receipt = make_backend(submission.cluster.type)->submit(submission, secrets)};
  save_record(record);
  return record;
}

}  // namespace braise
