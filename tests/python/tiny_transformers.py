"""Small transformers models with random weights, and inputs for them."""

import torch
import transformers

import burnish

VOCABULARY = 100
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
WIDE = TEXT | {"intermediate_size": 48}
GROUPED = WIDE | {"num_key_value_heads": 2}


def make(name, device="cpu", seed=0, **settings):
    """The usual initialization is so small that greedy decoding repeats one token."""
    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    model = kind(kind.config_class(**settings))
    for weight in model.parameters():
        if weight.dim() > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model.eval().requires_grad_(False).to(device)


def tokens(batch, length, device="cpu"):
    generator = torch.Generator().manual_seed(100 * batch + length)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


def padded(device="cpu", left=True):
    mask = (torch.arange(9) < torch.tensor([[9], [5], [2]])).long().to(device)
    mask = mask.flip(1) if left else mask
    inputs = {"input_ids": tokens(3, 9, device) * mask, "attention_mask": mask}
    return transformers.BatchEncoding(inputs)


def compiled(model, example=None, **options):
    """By default from one short row with no mask, so that all else tests what is dynamic."""
    example = {"input_ids": tokens(1, 7, model.device)} if example is None else example
    return burnish.compile(model, example, optimization_level=0, progress=False, **options)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def assert_same_tokens(fast, model, inputs, count=50, **options):
    wanted = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    got = fast.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    assert got.tolist() == wanted.tolist()
    return wanted


def tokenizer():
    """Its words are "w0" to "w99"."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
