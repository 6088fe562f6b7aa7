// Reads /proc, /sys and /dev, so that neither CUDA nor any other library is loaded.
#include "base/system/host.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>

#include "base/files.h"
#include "base/numbers.h"
#include "base/strings.h"

namespace braise {
namespace {

// The number that follows `label` at the start of a line. An empty label means a file of one number.
std::optional<int64_t> read_number(const fs::path& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t value = 0;
    if (line.starts_with(label) && std::istringstream(line.substr(label.size())) >> value) return value;
  }
  return std::nullopt;
}

// Cached file pages count as used, but give way, so only anonymous memory is taken off a limit.
int64_t room_in_control_groups(bool less_used) {
  int64_t room = INT64_MAX;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    const fs::path root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    // Slurm sets its limit on the job, some levels above the task.
    for (fs::path group = fs::path(line.substr(line.find('/'))).relative_path();;
         group = group.parent_path()) {
      const auto limit = read_number(root / group / (unified ? "memory.max" : "memory.limit_in_bytes"));
      const auto used = read_number(root / group / "memory.stat", unified ? "anon " : "total_rss ");
      if (limit) room = std::min(room, *limit - (less_used ? used.value_or(0) : 0));
      if (group.empty()) break;
    }
  }
  return room;
}

int64_t room_on_host(const char* label) {
  const auto kibibytes = read_number("/proc/meminfo", label);
  return kibibytes ? *kibibytes * 1024 : INT64_MAX;
}

}  // namespace

std::string machine_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? host_name() : id;
}

int64_t host_memory() {
  return std::min(room_on_host("MemTotal:"), room_in_control_groups(/*less_used=*/false));
}

int64_t available_host_memory() {
  return std::max<int64_t>(
      0, std::min(room_on_host("MemAvailable:"), room_in_control_groups(/*less_used=*/true)));
}

std::string host_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return host.data();
}

bool cpu_has_avx512() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512f") != 0;
#else
  return false;
#endif
}

bool cpu_has_bf16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

// `braise` does not load CUDA, so this counts the driver's device files.
int64_t visible_gpus() {
  constexpr std::string_view kPrefix = "nvidia";
  int64_t count = 0;
  for (const auto& entry : folder_entries("/dev")) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix) && parse_number<uint64_t>(name.substr(kPrefix.size()))) ++count;
  }
  const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
  if (listed == nullptr) return count;
  const std::vector<std::string> names = split(listed, ',');
  return std::min<int64_t>(count, std::ranges::find(names, "-1") - names.begin());
}

}  // namespace braise
