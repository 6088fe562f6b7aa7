# Pre-train Llama 3.1 70B at 16,384 tokens, on 32 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/pretrain, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 32}
model:
  max_context_width: 16384
  train_batch_size: 1
  max_global_batch_size: 128
  context_parallel_degree: 2
  shard_degree: 256
  fp8: true
