"""Processors for the tiny models that take images, with the token ids that their configs need."""

import transformers

_QWEN = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_bos_token": "<|vision_start|>",
    "vision_eos_token": "<|vision_end|>",
    "audio_token": "<|audio_pad|>",
    "audio_bos_token": "<|audio_start|>",
    "audio_eos_token": "<|audio_end|>",
}
_GEMMA = {
    "image_token": "<image_soft_token>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
}
_GEMMA_4 = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}
_PIXTRAL = {
    "image_token": "[IMG]",
    "image_break_token": "[IMG_BREAK]",
    "image_end_token": "[IMG_END]",
}
# How the class names start, of processors that need no settings.
_WITH_DEFAULTS = {"kimi_k25": "Kimi_K25", "minimax_m3_vl": "MiniMaxM3VL", "glm5_next": "Glm5Next"}
_TEMPLATE = (
    "{% for it in messages %}<s>{{ it.role }}\n{% if it.content is string %}{{ it.content }}"
    "{% else %}{% for part in it.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}</s>{% endfor %}<s>assistant\n"
)


def processor(architecture, tokenizer):
    """Build a processor. Return it with the token ids for the multimodal wrapper's config."""
    if architecture.startswith("qwen"):
        return _qwen(architecture, tokenizer)
    if architecture in _WITH_DEFAULTS:
        return _with_defaults(_WITH_DEFAULTS[architecture], tokenizer)
    builders = {"gemma3": _gemma, "gemma4_unified": _gemma_4, "mistral3": _pixtral}
    return builders[architecture](tokenizer)


def _with_tokens(tokenizer, tokens, image):
    template = _TEMPLATE.replace("IMAGE", image)
    tokenizer.add_special_tokens({"extra_special_tokens": list(tokens.values())})
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token")},
        pad_token=tokenizer.eos_token,
        extra_special_tokens=tokens,
        chat_template=template,
    )
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}
    return {"tokenizer": tokenizer, "chat_template": template}, ids


def _qwen(architecture, tokenizer):
    parts, ids = _with_tokens(tokenizer, _QWEN, "<|vision_start|><|image_pad|><|vision_end|>")
    size = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 192**2}}
    parts["image_processor"] = transformers.Qwen2VLImageProcessor(**size)
    settings = {f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("image", "video")}
    settings["vision_start_token_id"] = ids["vision_bos_token"]
    if architecture != "qwen3_omni_moe":
        parts["video_processor"] = transformers.Qwen3VLVideoProcessor(**size)
        settings["vision_end_token_id"] = ids["vision_eos_token"]
        return transformers.Qwen3VLProcessor(**parts), settings
    parts["video_processor"] = transformers.Qwen2VLVideoProcessor(**size)
    parts["feature_extractor"] = transformers.WhisperFeatureExtractor(feature_size=128)
    settings["audio_token_id"] = ids["audio_token"]
    settings["audio_start_token_id"] = ids["audio_bos_token"]
    return transformers.Qwen3OmniMoeProcessor(**parts), settings


def _gemma(tokenizer):
    # vLLM looks these up.
    tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    parts, ids = _with_tokens(tokenizer, _GEMMA, _GEMMA["boi_token"])
    pixels = transformers.Gemma3ImageProcessor(size={"height": 128, "width": 128})
    made = transformers.Gemma3Processor(image_processor=pixels, image_seq_length=16, **parts)
    return made, {f"{name}_index": number for name, number in ids.items()}


def _gemma_4(tokenizer):
    parts, ids = _with_tokens(tokenizer, _GEMMA_4, _GEMMA_4["image_token"])
    made = transformers.Gemma4UnifiedProcessor(
        feature_extractor=transformers.Gemma4UnifiedAudioFeatureExtractor(),
        image_processor=transformers.Gemma4UnifiedImageProcessor(patch_size=4, max_soft_tokens=70),
        video_processor=transformers.Gemma4UnifiedVideoProcessor(patch_size=4),
        image_seq_length=70,
        **parts,
    )
    named = {f"{name}_id": number for name, number in ids.items()}
    named["eoa_token_index"] = named.pop("eoa_token_id")
    return made, named


def _pixtral(tokenizer):
    parts, ids = _with_tokens(tokenizer, _PIXTRAL, _PIXTRAL["image_token"])
    pixels = transformers.PixtralImageProcessor(size={"longest_edge": 128}, patch_size=16)
    made = transformers.PixtralProcessor(pixels, patch_size=16, spatial_merge_size=2, **parts)
    return made, {"image_token_index": ids["image_token"]}


def _with_defaults(start, tokenizer):
    processor_class = getattr(transformers, f"{start}Processor")
    image = getattr(processor_class, "IMAGE_TOKEN", "<|media_pad|>")
    parts, ids = _with_tokens(tokenizer, {"image_token": image, "video_token": "<|video|>"}, image)
    for kind in ("Image", "Video"):
        parts[f"{kind.lower()}_processor"] = getattr(transformers, f"{start}{kind}Processor")()
    made = processor_class(**parts)
    return made, {f"{name}_id": number for name, number in ids.items()}
