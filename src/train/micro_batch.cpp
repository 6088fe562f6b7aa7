#include "train/micro_batch.h"

#include <algorithm>
#include <numeric>

namespace braise {
namespace {

constexpr size_t kFp8TokenMultiple = 16;
constexpr int kTokenNumberRowShift = 24;

template <typename Value>
Tensor on_device(const std::vector<Value>& values, at::Device device) {
  return upload(values.data(), std::ssize(values), c10::CppTypeToScalarType<Value>::value, device);
}

struct HostBatch {
  void add(const Row& row, int64_t position) {
    for (size_t index = 0; index < row.ids.size(); ++index) {
      token_numbers.push_back((position << kTokenNumberRowShift) + static_cast<int64_t>(index));
      if (row.targets[index] == kNoTarget) continue;
      labelled.push_back(static_cast<int64_t>(ids.size() + index));
      targets.push_back(row.targets[index]);
    }
    ids.insert(ids.end(), row.ids.begin(), row.ids.end());
    for (const int32_t length : row.document_lengths) {
      offsets.push_back(offsets.back() + length);
      for (int32_t index = 0; index < length; ++index) positions.push_back(index);
      longest = std::max(longest, length);
    }
  }

  // Padding is a document of its own with no targets, so nothing sees it and its gradients are zero. It
  // repeats the start of the batch, so that it adds no values of its own to FP8's abs-maxima.
  void pad_to_multiple(size_t multiple) {
    const size_t missing = (multiple - ids.size() % multiple) % multiple;
    if (missing == 0) return;
    Row padding{{}, std::vector(missing, kNoTarget), {}};
    for (size_t index = 0; index < missing; ++index) {
      const size_t source = index % ids.size();
      padding.ids.push_back(ids[source]);
      if (positions[source] == 0) padding.document_lengths.push_back(0);
      ++padding.document_lengths.back();
    }
    add(padding, token_numbers.front() >> kTokenNumberRowShift);
  }

  MicroBatch to(at::Device device) const {
    return {.ids = on_device(ids, device),
            .positions = on_device(positions, device),
            .token_numbers = on_device(token_numbers, device),
            .documents = Documents(offsets, offsets, device),
            .labelled = labelled.size() == ids.size() ? Tensor() : on_device(labelled, device),
            .targets = on_device(targets, device),
            .position_limit = longest};
  }

  std::vector<int32_t> ids, positions, targets;
  std::vector<int32_t> offsets = {0};
  std::vector<int64_t> labelled, token_numbers;
  int32_t longest = 0;
};

}  // namespace

MicroBatch make_training_batch(std::span<const Row> rows, int64_t first_position, const Model& model) {
  HostBatch host;
  for (const Row& row : rows) host.add(row, first_position++);
  if (model.fp8() != nullptr) host.pad_to_multiple(kFp8TokenMultiple);
  MicroBatch batch = host.to(model.placement().device);
  if (model.units().front().is_trained()) batch.groups.emplace(host.ids, model.placement().device);
  return batch;
}

MicroBatch make_evaluation_batch(std::span<const Row> rows, at::Device device) {
  HostBatch host;
  for (const Row& row : rows) host.add(row, 0);
  return host.to(device);
}

MicroBatch make_generation_batch(const std::vector<int32_t>& ids, int32_t earlier, bool all_logits,
                                 at::Device device) {
  const auto count = static_cast<int32_t>(ids.size());
  std::vector<int32_t> positions(count);
  std::iota(positions.begin(), positions.end(), earlier);
  return {.ids = on_device(ids, device),
          .positions = on_device(positions, device),
          .documents = Documents({0, count}, {0, earlier + count}, device),
          .labelled = all_logits ? Tensor() : on_device(std::vector<int64_t>{count - 1}, device),
          .position_limit = earlier + count};
}

}  // namespace braise
