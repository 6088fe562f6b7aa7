#pragma once

#include <memory>

#include "job/layout.h"
#include "parallel/group.h"
#include "parallel/rendezvous.h"

namespace braise {

// This rank's groups along each axis of the layout. One device is the mesh whose groups all have one member.
class Mesh : public Peers {
 public:
  // Refuses unless every rank has the same job, which must be settled and have its fingerprints.
  Mesh(const Job& job, const LaunchEnvironment& launch, at::Device device);

  int64_t rank() const override { return hosts.index(); }
  int64_t size() const override { return hosts.size(); }
  std::vector<Json> exchange(const Json& own) const override;
  std::string broadcast(const std::string& text, int64_t root) const override;

  bool is_first_stage() const { return place.pipeline == 0; }
  bool is_last_stage() const { return place.pipeline == layout.pipeline - 1; }

  // Around each tensor-parallel region: all tokens go in, and partial sums come out. Under sequence
  // parallelism the residual stream outside holds only this rank's share of the tokens. Each is the other's
  // backward.
  Tensor gather_tokens(const Tensor& residual) const {
    return layout.sequence_parallel ? tensor.all_gather(residual) : residual;
  }
  Tensor sum_to_residual_(const Tensor& partial) const;
  int64_t residual_tokens(int64_t tokens) const {
    return layout.sequence_parallel ? tokens / tensor.size() : tokens;
  }

  ParallelSpec layout;
  Coordinates place;
  Group hosts;  // Every rank, for tensors in host memory. The others are for the device's.
  Group world;
  Group stage;  // Only under FP8.
  Group tensor;
  Group kv_copies;  // The tensor-parallel ranks that hold one KV head.
  Group context;
  Group shard;
  Group replica;
  Group pipeline;
  Group tied_ends;  // Its first and last stage, if they share the embedding.

 private:
  void check_same_job(const Job& job) const;

  std::unique_ptr<Rendezvous> rendezvous_;
};

}  // namespace braise
