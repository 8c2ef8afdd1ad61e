"""References that are cheap to quantize and to check: real models cut short, and wide layers."""

import torch
import transformers

from zoo import tiny
from zoo.editing import Copy

VISION_LAYERS = 2
VOCABULARY = 4096
# Llama-70B has 8,192 channels and 28,672 neurons. Each of these has one of the two, so that its
# rows and columns are as long as the real ones, with a fifteenth of the weights.
WIDE = {
    "hidden-8192": {"hidden_size": 8192, "intermediate_size": 1024},
    "mlp-28672": {"hidden_size": 512, "intermediate_size": 28672},
}
_ATTENTION = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}


def cut_short(source, layers, folder):
    """Save a trained model's first layers as a model of their own."""
    config = transformers.AutoConfig.from_pretrained(source)
    text = config.get_text_config()
    text.num_hidden_layers = layers
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:layers]
    if hasattr(config, "vision_config"):
        config.vision_config.num_hidden_layers = VISION_LAYERS
    dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    loader = getattr(transformers, config.architectures[0])
    loader.from_pretrained(source, config=config, dtype=dtype).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def heavy_tailed(outputs, inputs):
    """A matrix with a trained model's irregularities, which a Gaussian lacks.

    Its kurtosis is about 6 within a row before the outliers. Rows and columns vary in size, one
    column in 1,000 is 10 times the rest, one row in 1,000 is nearly dead, and 4 weights are 100
    times the usual.
    """
    weight = torch.randn(outputs, inputs) * torch.empty(outputs, inputs).log_normal_(0, 0.35)
    weight *= torch.empty(outputs, 1).log_normal_(0, 0.3) * torch.empty(inputs).log_normal_(0, 0.2)
    weight[:, torch.randperm(inputs)[: 1 + inputs // 1000]] *= 10
    weight[torch.randperm(outputs)[: 1 + outputs // 1000]] *= 0.01
    weight.view(-1)[torch.randint(weight.numel(), (4,))] = 100
    return 0.015 * weight


def wide_layer(name, folder):
    """Save one synthetic Llama layer of a shape in WIDE."""
    model = tiny.model("llama", vocab_size=512, num_hidden_layers=1, **_ATTENTION, **WIDE[name])
    for parameter in model.parameters():
        if parameter.ndim == 2:
            parameter.data.copy_(heavy_tailed(*parameter.shape))
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def with_small_vocabulary(source, parent):
    """A copy in `parent` with the first tokens alone, since the tables are most of a cut model."""
    folder = parent / source.name
    if not folder.exists():
        copy = Copy(source)
        text = copy.config.get("text_config", copy.config)
        tokens = text["vocab_size"]
        text["vocab_size"] = min(tokens, VOCABULARY)
        for name, tensor in copy.tensors.items():
            if tensor.ndim == 2 and len(tensor) == tokens:
                copy.tensors[name] = tensor[:VOCABULARY]
        copy.save(folder)
    return folder
