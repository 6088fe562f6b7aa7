#include "agent/ranks.h"

#include <arpa/inet.h>
#include <sched.h>
#include <sys/socket.h>

#include <cstring>
#include <fstream>

#include "base/error.h"

namespace braise {
namespace {

// With fewer, a rank's communication threads would wait for its arithmetic.
constexpr int64_t kFewestCoresToPin = 2;

// The hardware threads that we may use, by physical core.
std::vector<std::vector<int>> usable_cores() {
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  std::map<int, std::vector<int>> by_first_sibling;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu));
    int first = 0;
    by_first_sibling[siblings >> first ? first : cpu].push_back(cpu);
  }
  std::vector<std::vector<int>> cores;
  cores.reserve(by_first_sibling.size());
  for (const auto& [first, threads] : by_first_sibling) cores.push_back(threads);
  return cores;
}

// Rank 0 inherits the socket, so no other program can take the port between our choice and its use.
Descriptor listen_on_loopback(int& port) {
  Descriptor listener(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (listener.get() < 0 || ::bind(listener.get(), generic, size) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0 || ::getsockname(listener.get(), generic, &size) != 0) {
    fail("cannot open a port on 127.0.0.1 for the ranks to meet at: {}", std::strerror(errno));
  }
  port = ntohs(address.sin_port);
  return listener;
}

// Returns false, and changes nothing, if the user has set it.
bool set_default(ProcessSpec& process, const std::string& name, const std::string& value) {
  return std::getenv(name.c_str()) == nullptr && process.environment.emplace(name, value).second;
}

void divide_cores(std::vector<ProcessSpec>& processes) {
  const std::vector<std::vector<int>> cores = usable_cores();
  const int64_t share = std::ssize(cores) / std::ssize(processes);
  auto core = cores.begin();
  for (ProcessSpec& process : processes) {
    const bool ours = set_default(process, "OMP_NUM_THREADS", std::to_string(std::max<int64_t>(share, 1)));
    if (!ours || share < kFewestCoresToPin) continue;
    for (const auto end = core + share; core != end; ++core) {
      process.cpus.insert(process.cpus.end(), core->begin(), core->end());
    }
  }
}

}  // namespace

LocalRanks plan_local_ranks(const ProcessSpec& process, int64_t count) {
  LocalRanks ranks{std::vector<ProcessSpec>(count, process), Descriptor()};
  int port = 0;
  if (count > 1) {
    ranks.store_socket = listen_on_loopback(port);
    ranks.processes[0].inherited = ranks.store_socket.get();
    ranks.processes[0].environment["BRAISE_STORE_FD"] = std::to_string(ranks.store_socket.get());
    divide_cores(ranks.processes);
  }
  for (int64_t rank = 0; rank < count; ++rank) {
    ProcessSpec& own = ranks.processes[rank];
    // Also for a single rank, which must not believe the variables of a job that it happens to run inside.
    for (const char* name : {"RANK", "LOCAL_RANK"}) own.environment[name] = std::to_string(rank);
    for (const char* name : {"WORLD_SIZE", "LOCAL_WORLD_SIZE"}) own.environment[name] = std::to_string(count);
    if (count == 1) continue;
    own.environment["MASTER_ADDR"] = "127.0.0.1";
    own.environment["MASTER_PORT"] = std::to_string(port);
    for (const char* name : {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}) set_default(own, name, "lo");
  }
  return ranks;
}

}  // namespace braise
