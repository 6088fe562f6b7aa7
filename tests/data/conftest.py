import json

import pytest
from support.data import Data
from support.programs import ROOT
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHAT_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if 'tool_calls' in message %}{{ message.tool_calls[0].function | tojson }}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def data(braise):
    return Data(braise)


@pytest.fixture(scope="session")
def corpus():
    return "".join(path.read_text() for path in sorted((ROOT / "src" / "base").glob("*.cpp")))


def train_tokenizer(style, corpus):
    if style == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        # With no pre-tokenizer, as in Llama 2, and with merges that cross spaces and lines.
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        )
        alphabet = []
    else:
        tokenizer = Tokenizer(models.BPE())
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "gpt2")
        split = pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated")
        tokenizer.pre_tokenizer = (
            byte_level if style == "gpt2" else pre_tokenizers.Sequence([split, byte_level])
        )
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus.split("\n\n"), trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    saved = json.loads(tokenizer.to_str())
    if style == "sentencepiece":
        vocabulary = saved["model"]["vocab"]
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    return Tokenizer.from_str(json.dumps(saved))


class SavedTokenizer:
    """A tokenizer made by `tokenizers`, whose start id is 0 and end id 1."""

    def __init__(self, folder, style, corpus, chat_template):
        self.folder = folder
        self.reference = train_tokenizer(style, corpus)
        self.reference.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        if chat_template:
            config["chat_template"] = chat_template
        (folder / "tokenizer_config.json").write_text(json.dumps(config))

    def __call__(self, text):
        return self.reference.encode(text, add_special_tokens=False).ids


@pytest.fixture(scope="session", params=["gpt2", "llama3", "sentencepiece"])
def tokenizer(request, tmp_path_factory, corpus):
    return SavedTokenizer(tmp_path_factory.mktemp(request.param), request.param, corpus, None)


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory, corpus):
    return SavedTokenizer(tmp_path_factory.mktemp("chat"), "llama3", corpus, CHAT_TEMPLATE)
