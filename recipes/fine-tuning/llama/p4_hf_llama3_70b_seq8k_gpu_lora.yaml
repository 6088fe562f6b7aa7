# LoRA on Llama 3.1 70B at 8,192 tokens, on 20 p4d.24xlarge nodes
defaults: [parts/model/llama-3.1-70b, parts/method/lora, parts/hardware/p4d.24xlarge]
trainer: {num_nodes: 20}
model:
  max_context_width: 8192
  train_batch_size: 1
  max_global_batch_size: 160
  shard_degree: 160
