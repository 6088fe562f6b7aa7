#pragma once

#include <memory>

#include "job/job.h"
#include "kernels/device.h"
#include "model/parameters.h"

namespace braise {

// The device, kernels and peers that a job runs on.
class Hardware {
 public:
  // Settles the job's accelerator and precision. Refuses a job that this machine cannot run.
  Hardware(Job& job, const LaunchEnvironment& launch);

  Placement placement() const { return {*kernels_, *mesh_, device_, dtype_}; }
  const Mesh& mesh() const { return *mesh_; }
  const DeviceInfo& info() const { return info_; }

 private:
  at::Device device_;
  at::ScalarType dtype_;
  DeviceInfo info_;
  std::unique_ptr<Kernels> kernels_;
  std::unique_ptr<Mesh> mesh_;
};

}  // namespace braise
