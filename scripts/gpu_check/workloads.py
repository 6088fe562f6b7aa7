"""The benchmarks' shapes, which Braise and its peers both read."""

from dataclasses import dataclass, replace

LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    hidden: int
    ffn: int
    row_length: int
    heads: int = 32
    kv_heads: int = 8
    vocab: int = 128256
    tied: bool = False
    lora_rank: int = 0
    step_tokens: int = 65536

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def step_rows(self) -> int:
        return self.step_tokens // self.row_length

    def flops_per_token(self) -> int:
        """Model FLOPs as docs/gpu.md defines them, worked out apart from the engine's own count."""
        kv = self.kv_heads * self.head_dim
        square, wide = (self.hidden, self.hidden), (self.hidden, self.ffn)
        shapes = [square, square, (self.hidden, kv), (self.hidden, kv), wide, wide, wide]
        weights = self.layers * sum(a * b for a, b in shapes) + self.hidden * self.vocab
        adapters = self.layers * self.lora_rank * sum(a + b for a, b in shapes)
        attention = 6 * self.layers * self.hidden * self.row_length
        return (4 if self.lora_rank else 6) * weights + 6 * adapters + attention

    def shrunk(self) -> "Workload":
        """The same code paths in a second on a CPU."""
        sizes = {"hidden": 64, "ffn": 96, "heads": 4, "kv_heads": 2, "vocab": 272}
        return replace(self, layers=2, row_length=32, step_tokens=128, **sizes)  # type: ignore[arg-type]


LLAMA_1B = Workload("Llama 3.2 1B", layers=16, hidden=2048, ffn=8192, row_length=8192, tied=True)
LLAMA_8B_PART = Workload("8 layers of Llama 3.1 8B", layers=8, hidden=4096, ffn=14336, row_length=8192)
LLAMA_8B_LORA = Workload(
    "Llama 3.1 8B LoRA", layers=32, hidden=4096, ffn=14336, row_length=4096, lora_rank=16
)
