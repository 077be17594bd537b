"""Published models, wrapped as their users wrap them to export.

Each function takes the model's folder, and gives the module, inputs at several shapes, and the
dynamic axes of each input. The first inputs are those to export with.
"""

import numpy as np
import torch

from graphs import normal


class Call(torch.nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, *inputs):
        return self.function(self.model, *inputs)


def load(kind, folder):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(folder)


def photos(count, height, width):
    from skimage import data, transform

    resized = [
        transform.resize(photo, (height, width)) for photo in (data.chelsea(), data.coffee())
    ]
    pixels = (np.stack(resized[:count]) - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")


def tokens(batch, length):
    return np.random.default_rng([batch, length]).integers(5, 5000, (batch, length))


def mask(batch, length):
    """Every row but the first ends in padding."""
    return (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)


def detr(folder):
    def detect(model, pixels, valid):
        result = model(pixel_values=pixels, pixel_mask=valid)
        return result.logits, result.pred_boxes

    batches = []
    for count, height, width in [(2, 224, 288), (1, 333, 250)]:
        valid = np.ones((count, height, width), np.int64)
        valid[-1, :, -40:] = 0
        batches.append({"pixel_values": photos(count, height, width), "pixel_mask": valid})
    axes = [{0: "batch", 2: "height", 3: "width"}, {0: "batch", 1: "height", 2: "width"}]
    return Call(load("DetrForObjectDetection", folder), detect), batches, axes


def dinov2(folder):
    model = load("AutoModel", folder)
    batches = [{"pixel_values": photos(*shape)} for shape in [(2, 224, 196), (1, 154, 266)]]
    axes = [{0: "batch", 2: "height", 3: "width"}]
    return Call(model, lambda model, pixels: model(pixels).last_hidden_state), batches, axes


def whisper_encoder(folder):
    model = load("WhisperModel", folder).encoder
    batches = [{"input_features": normal(batch, 80, 3000) / 2} for batch in (2, 1)]
    return Call(model, lambda model, x: model(x).last_hidden_state), batches, [{0: "batch"}]


def whisper_decoder(folder):
    def decode(model, ids, encoded):
        return model(decoder_input_ids=ids, encoder_outputs=(encoded,), use_cache=False).logits

    batches = [
        {"input_ids": tokens(batch, length), "encoded": normal(batch, frames, 384)}
        for batch, length, frames in [(2, 5, 300), (1, 9, 1500), (1, 1, 1500)]
    ]
    model = load("WhisperForConditionalGeneration", folder)
    return Call(model, decode), batches, [{0: "batch", 1: "length"}, {0: "batch", 1: "frames"}]


def gpt2(folder):
    from transformers import DynamicCache

    def step(model, ids, valid, *past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(input_ids=ids, attention_mask=valid, past_key_values=cache, use_cache=True)
        layers = result.past_key_values.layers
        return result.logits, *(part for layer in layers for part in (layer.keys, layer.values))

    batches = [
        {"input_ids": tokens(batch, length), "attention_mask": mask(batch, past + length)}
        | {f"past_{i}": normal(batch, 12, past, 64, seed=i) for i in range(24)}
        for batch, length, past in [(2, 3, 5), (1, 7, 0), (1, 1, 7)]
    ]
    axes = [{0: "batch", 1: "length"}, {0: "batch", 1: "total"}] + [{0: "batch", 2: "past"}] * 24
    return Call(load("AutoModelForCausalLM", folder), step), batches, axes


def t5(folder):
    def translate(model, ids, valid, target):
        return model(ids, attention_mask=valid, decoder_input_ids=target, use_cache=False).logits

    batches = [
        {
            "input_ids": tokens(batch, length),
            "attention_mask": mask(batch, length),
            "decoder_input_ids": tokens(batch, target),
        }
        for batch, length, target in [(2, 9, 4), (1, 40, 21), (3, 5, 1)]
    ]
    model = load("T5ForConditionalGeneration", folder)
    axes = [{0: "batch", 1: "length"}] * 2 + [{0: "batch", 1: "target"}]
    return Call(model, translate), batches, axes


def wav2vec2(folder):
    model = load("Wav2Vec2ForCTC", folder)
    batches = [{"input_values": normal(*shape)} for shape in [(2, 8000), (1, 20011)]]
    return Call(model, lambda model, x: model(x).logits), batches, [{0: "batch", 1: "samples"}]


MODELS = {
    "detr": ("facebook/detr-resnet-50", detr),
    "dinov2": ("facebook/dinov2-small", dinov2),
    "whisper_encoder": ("openai/whisper-tiny", whisper_encoder),
    "whisper_decoder": ("openai/whisper-tiny", whisper_decoder),
    "gpt2": ("openai-community/gpt2", gpt2),
    "t5": ("google-t5/t5-small", t5),
    "wav2vec2": ("facebook/wav2vec2-base-960h", wav2vec2),
}
