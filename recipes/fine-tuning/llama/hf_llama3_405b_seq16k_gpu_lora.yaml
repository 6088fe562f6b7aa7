# LoRA on Llama 3.1 405B at 16,384 tokens, on 6 p5.48xlarge nodes
defaults: [parts/model/llama-3.1-405b, parts/method/lora, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 6}
model:
  max_context_width: 16384
  train_batch_size: 1
  max_global_batch_size: 48
  shard_degree: 48
  offload_activations: true
