# LoRA on Llama 3.1 8B at 8,192 tokens, on 1 p5.48xlarge node
defaults: [parts/model/llama-3.1-8b, parts/method/lora, parts/hardware/p5.48xlarge]
trainer: {num_nodes: 1}
model:
  max_context_width: 8192
  train_batch_size: 2
  max_global_batch_size: 16
  shard_degree: 8
