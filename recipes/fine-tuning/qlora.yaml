# The same as LoRA, with the frozen model's linear weights held in 4 bits
defaults:
  - fine-tuning/lora
  - _self_

model:
  peft:
    peft_type: qlora_4bit
