#pragma once

#include <functional>

#include "base/files.h"
#include "job/tensors.h"
#include "kernels/kernels.h"

// Exports stream: they ask for one tensor at a time. Each fills a folder that the caller then publishes.
namespace braise {

// Gives a tensor in any floating type, on any device.
using TensorReader = std::function<Tensor(const TensorInfo&)>;

// A Hugging Face model, with any adapters merged in.
void write_model(const fs::path& folder, const Job& job, const TensorReader& read, at::ScalarType dtype);

// A PEFT adapter, in fp32.
void write_adapter(const fs::path& folder, const Job& job, const TensorReader& read);

}  // namespace braise
