# A very small GPT-3, with the keys that NeMo's launcher gives one.
hydra:
  searchpath: [file:///opt/nemo/conf]
run: {name: gpt3, results_dir: "${base_results_dir}/${.name}", time_limit: "0-02:00:00", dependency: singleton}
trainer:
  num_nodes: 1
  devices: 4
  accelerator: cpu
  precision: 32
  logger: false
  enable_checkpointing: false
  use_distributed_sampler: false
  max_epochs: null
  max_steps: 6
  max_time: "00:01:50:00"
  val_check_interval: 3
  limit_val_batches: 4
  limit_test_batches: 4
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
exp_manager:
  explicit_log_dir: ${training.run.results_dir}/results
  exp_dir: null
  create_wandb_logger: false
  wandb_logger_kwargs: {project: tests, name: "${training.run.name}"}
  resume_if_exists: true
  create_checkpoint_callback: true
  checkpoint_callback_params:
    monitor: val_loss
    mode: min
    save_top_k: 3
    always_save_nemo: false
    filename: "gpt--{step}"
    model_parallel_size: ${multiply:${training.model.tensor_model_parallel_size},${training.model.pipeline_model_parallel_size}}
model:
  mcore_gpt: true
  micro_batch_size: 2
  global_batch_size: 6
  rampup_batch_size: null
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: null
  encoder_seq_length: 32
  max_position_embeddings: 40
  num_layers: 2
  hidden_size: 36
  ffn_hidden_size: ${multiply:4,${.hidden_size}}
  num_attention_heads: 6
  num_query_groups: null
  kv_channels: null
  init_method_std: 0.05
  hidden_dropout: 0.1
  attention_dropout: 0.1
  apply_query_key_layer_scaling: true
  layernorm_epsilon: 1e-5
  make_vocab_size_divisible_by: 128
  activations_checkpoint_granularity: selective
  sequence_parallel: true
  fsdp: false
  fp8: false
  fp8_hybrid: true
  megatron_amp_O2: true
  seed: 7
  nsys_profile: {enabled: false, trace: [cuda]}
  tokenizer:
    library: megatron
    type: GPT2BPETokenizer
    model: null
    vocab_file: ${data_dir}/vocab.json
    merge_file: ${data_dir}/merges.txt
  optim:
    name: distributed_fused_adam
    overlap_grad_sync: true
    lr: 3e-3
    eps: 1e-5
    weight_decay: 0.1
    betas: [0.9, 0.95]
    sched: {name: CosineAnnealing, warmup_steps: 1, constant_steps: 1, min_lr: 3e-4}
  data:
    data_impl: mmap
    splits_string: "8,1,1"
    seq_length: 32
    reset_position_ids: false
    reset_attention_mask: false
    eod_mask_loss: false
    data_prefix: [.25, "${data_dir}/first", .75, "${data_dir}/second"]
