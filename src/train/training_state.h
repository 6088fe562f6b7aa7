#pragma once

#include <string>

#include "model/model.h"
#include "train/resume.h"

// What a checkpoint holds of a model: masters, optimizer moments and FP8 history. Frozen weights are not
// saved.
namespace braise {

// Writes the state as slices, adds them to `manifest`, and publishes the folder once all of it is durable.
void save_training_state(Model& model, Manifest manifest, const fs::path& folder);

// Loads all but the weights, which load_weights() takes from the same checkpoint.
void load_optimizer_state(Model& model, const OpenCheckpoint& checkpoint);

}  // namespace braise
