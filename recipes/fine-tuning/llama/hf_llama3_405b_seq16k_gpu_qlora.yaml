# QLoRA on Llama 3.1 405B at 16,384 tokens, on 2 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-405b, parts/method/qlora, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 2}
model:
  max_context_width: 16384
  train_batch_size: 1
  max_global_batch_size: 16
  shard_degree: 16
  offload_activations: true
