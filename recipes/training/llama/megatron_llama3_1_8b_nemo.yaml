# Pre-train Llama 3.1 8B at 8,192 tokens, on 16 p5.48xlarge nodes, from Megatron corpora
defaults: [parts/model/llama-3.1-8b, parts/method/pretrain, parts/hardware/p5.48xlarge]
run: {time_limit: "0-01:30:00", dependency: singleton}
trainer:
  num_nodes: 16
  max_steps: 300000
  log_every_n_steps: 10
  val_check_interval: 2000
  limit_val_batches: 32
  gradient_clip_val: 1.0
model:
  mcore_gpt: true
  encoder_seq_length: 8192
  micro_batch_size: 1
  global_batch_size: 2048
  seed: 1234
  init_method_std: 0.01
  activation_checkpointing: auto
  optim: {name: distributed_fused_adam, weight_decay: 0.1, sched: {warmup_steps: 500, min_lr: 1e-5}}
  data:
    splits_string: 99990,8,2
    reset_position_ids: true
    reset_attention_mask: true
