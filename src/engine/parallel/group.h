// Process groups and their collectives.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "base/peers.h"

namespace c10d {
class Backend;
}

namespace braise {

using at::Tensor;

// A collective in flight. The handle keeps its tensors alive. On a GPU, waiting only orders the streams.
class CollectiveHandle {
 public:
  CollectiveHandle() = default;
  explicit CollectiveHandle(std::function<void()> finish) : finish_(std::move(finish)) {}

  void wait() {
    if (finish_) std::exchange(finish_, nullptr)();
  }

 private:
  std::function<void()> finish_;
};

enum class Reduction { kSum, kMax };

// Ranks that run collectives together, on contiguous tensors that are joined or split along their first axis.
// A group of one does nothing and copies nothing, so one device needs no code of its own. Failures throw
// PeerLost, unless they are this rank's own.
//
// On a GPU all computation runs on one stream, and each group has an NCCL stream. A transfer starts after the
// computation queued so far, and its buffers are held until the compute stream has waited for it.
//
// A GPU may run the operations of different groups one at a time, in the order in which they were started. So
// the ranks' orders must fit together even if every start waited for all members.
class Group {
 public:
  Group() = default;
  explicit Group(std::shared_ptr<c10d::Backend> backend);

  int64_t size() const { return size_; }
  int64_t index() const { return index_; }

  CollectiveHandle start_all_reduce_(const Tensor& values, Reduction reduction = Reduction::kSum) const;
  void all_reduce_(const Tensor& values, Reduction reduction = Reduction::kSum) const {
    start_all_reduce_(values, reduction).wait();
  }

  // `part` may be this rank's own place in `whole`.
  CollectiveHandle start_all_gather_(const Tensor& whole, const Tensor& part) const;
  Tensor all_gather(const Tensor& part) const;

  // Adds this rank's part of the sum of everyone's `whole` to `part`.
  CollectiveHandle start_reduce_scatter_(const Tensor& part, const Tensor& whole) const;
  Tensor reduce_scatter(const Tensor& whole) const;

  // Sends the next sent[i] rows of `values` to member i, and returns the received[i] rows from each in turn.
  Tensor all_to_all(const Tensor& values, std::vector<int64_t> sent, std::vector<int64_t> received) const;

  void broadcast_(const Tensor& values, int64_t root) const;

  // Sends and receives as one operation. Two messages that cross must go this way: NCCL does not promise that
  // a send and a receive posted apart can both make progress. The peer must mirror it in one call, since NCCL
  // may hold a send back until a receive beside it has its answer.
  void send_and_receive_(const std::vector<Tensor>& outgoing, const std::vector<Tensor>& incoming,
                         int64_t peer) const;

  // For host memory. Messages between two ranks arrive in order.
  CollectiveHandle start_send(const Tensor& values, int64_t to) const;
  CollectiveHandle start_receive_(const Tensor& values, int64_t from) const;

 private:
  std::shared_ptr<c10d::Backend> backend_;
  int64_t size_ = 1;
  int64_t index_ = 0;
};

}  // namespace braise
