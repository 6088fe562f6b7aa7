# Train a LoRA adapter on a frozen Hugging Face model, and export it merged and as a PEFT adapter
defaults:
  - fine-tuning/sft
  - _self_

model:
  peft:
    # Rank 32 and alpha 16 on every linear layer are the defaults. Left unset, they yield to an initial_adapter.
    peft_type: lora
    dropout: 0.0
