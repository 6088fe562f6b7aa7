# Pre-train Mistral 7B at 8,192 tokens, on 32 p5.48xlarge nodes
defaults: [parts/model/mistral-7b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 8192
  train_batch_size: 2
  max_global_batch_size: 256
  tensor_model_parallel_degree: 2
  shard_degree: 64
  fp8: true
