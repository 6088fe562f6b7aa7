#include "job/instances.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/strings.h"

namespace braise {
namespace {

struct Size {
  std::string_view name;
  int64_t accelerators;
  int64_t efa_devices;
  double network_gbps;
};

// Counts, memory and network follow EC2's DescribeInstanceTypes, and speeds the makers' data sheets.
std::vector<Instance> make_table() {
  std::vector<Instance> table;
  const auto add = [&](Instance family, std::initializer_list<Size> sizes) {
    const std::string prefix = family.name + ".";
    for (const Size& size : sizes) {
      family.name = prefix + std::string(size.name);
      family.accelerators = size.accelerators;
      family.efa_devices = size.efa_devices;
      family.network_gbps = size.network_gbps;
      table.push_back(family);
      table.back().rdma = family.rdma && size.accelerators > 1;
    }
  };
  const auto gpu = [](const std::string& name, std::string_view model, int64_t memory_mib, double bf16,
                      double fp8) {
    return Instance{name, Chip::kGpu, model, 0, 1, memory_mib, 0, name.starts_with('p'), 0, bf16, fp8};
  };
  // clang-format off
  add(gpu("p4d", "A100", 40960, 312, 0), {{"24xlarge", 8, 4, 400}});
  add(gpu("p4de", "A100", 81920, 312, 0), {{"24xlarge", 8, 4, 400}});
  add(gpu("p5", "H100", 81920, 989, 1979), {{"4xlarge", 1, 1, 100}, {"48xlarge", 8, 32, 3200}});
  add(gpu("p5e", "H200", 144384, 989, 1979), {{"48xlarge", 8, 32, 3200}});
  add(gpu("p5en", "H200", 144384, 989, 1979), {{"48xlarge", 8, 16, 3200}});
  add(gpu("g5", "A10G", 22888, 70, 0),
      {{"xlarge", 1, 0, 10}, {"2xlarge", 1, 0, 10}, {"4xlarge", 1, 0, 25}, {"8xlarge", 1, 1, 25},
       {"12xlarge", 4, 1, 40}, {"16xlarge", 1, 1, 25}, {"24xlarge", 4, 1, 50}, {"48xlarge", 8, 1, 100}});
  add(gpu("g6", "L4", 22888, 121, 242),
      {{"xlarge", 1, 0, 10}, {"2xlarge", 1, 0, 10}, {"4xlarge", 1, 0, 25}, {"8xlarge", 1, 1, 25},
       {"12xlarge", 4, 1, 40}, {"16xlarge", 1, 1, 25}, {"24xlarge", 4, 1, 50}, {"48xlarge", 8, 1, 100}});
  add(gpu("g6e", "L40S", 45776, 362, 733),
      {{"xlarge", 1, 0, 20}, {"2xlarge", 1, 0, 20}, {"4xlarge", 1, 0, 20}, {"8xlarge", 1, 1, 25},
       {"12xlarge", 4, 1, 100}, {"16xlarge", 1, 1, 35}, {"24xlarge", 4, 2, 200}, {"48xlarge", 8, 4, 400}});
  add({"trn1", Chip::kTrainium, "Trainium", 0, 2, 32768, 0, true, 0, 190, 190},
      {{"2xlarge", 1, 0, 12.5}, {"32xlarge", 16, 8, 800}});
  add({"trn1n", Chip::kTrainium, "Trainium", 0, 2, 32768, 0, true, 0, 190, 190}, {{"32xlarge", 16, 16, 1600}});
  // A process drives two of a chip's eight cores.
  add({"trn2", Chip::kTrainium, "Trainium2", 0, 4, 98304, 0, true, 0, 667, 1299}, {{"48xlarge", 16, 16, 3200}});
  // clang-format on
  return table;
}

// EC2 names these by a class letter, a generation, options and a size: c5n.18xlarge.
bool is_cpu_instance(std::string_view name) {
  const size_t dot = name.find('.');
  if (dot == std::string_view::npos || dot < 2) return false;
  if (std::string_view("cmrt").find(name[0]) == std::string_view::npos || std::isdigit(name[1]) == 0)
    return false;
  const std::string_view size = name.substr(dot + 1);
  const size_t digits = std::min(size.find_first_not_of("0123456789"), size.size());
  constexpr std::array<std::string_view, 6> kSizes = {"nano", "micro", "small", "medium", "large", "metal"};
  return size.substr(digits) == "xlarge" || std::ranges::count(kSizes, size) > 0;
}

}  // namespace

std::span<const Instance> accelerated_instances() {
  static const std::vector<Instance> table = make_table();
  return table;
}

std::optional<Instance> find_instance(std::string_view name) {
  std::string plain = lower_case(name);
  if (plain.starts_with("ml.")) plain.erase(0, 3);
  for (const Instance& instance : accelerated_instances()) {
    if (instance.name == plain) return instance;
  }
  if (plain == kGenericInstance || is_cpu_instance(plain)) return Instance{.name = plain};
  return std::nullopt;
}

std::map<std::string, std::string> network_environment(const Instance& instance, int64_t nodes) {
  std::map<std::string, std::string> environment;
  if (nodes == 1 || instance.chip == Chip::kNone) return environment;
  if (instance.chip == Chip::kGpu) {
    environment["NCCL_SOCKET_IFNAME"] = "^lo,docker,veth_def_agent";
    environment["NCCL_IGNORE_DISABLED_P2P"] = "1";
    environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1";
  }
  if (instance.efa_devices > 0) {
    environment["FI_PROVIDER"] = "efa";
    environment["FI_EFA_FORK_SAFE"] = "1";
  }
  if (instance.rdma) environment["FI_EFA_USE_DEVICE_RDMA"] = "1";
  return environment;
}

}  // namespace braise
