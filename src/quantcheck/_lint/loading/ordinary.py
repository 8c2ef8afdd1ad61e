"""What plainly ordinary files hold. A file that does not fit is not wrong, only in doubt."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

Size = Annotated[int, Field(gt=0)]
Id = Annotated[int, Field(ge=0)]
Real = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Dtype = Literal["bfloat16", "float16", "float32"] | None
# transformers takes no whole number for these.
_FRACTIONS = ("rms_norm_eps", "initializer_range", "router_aux_loss_coef")
# These mean something to every config class, and no ordinary language model sets them.
_UNUSUAL = (
    *("id2label", "label2id", "num_labels", "problem_type", "output_attentions", "auto_map"),
    *("per_layer_config", "mlp_layer_types", "configuration_files", "use_return_dict"),
    *("partial_rotary_factor", "text_config", "decoder", "generator", "num_heads"),
)


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _Rope(_Strict, extra="forbid"):
    rope_type: Literal["default"] = "default"
    rope_theta: Real = 1


class _Llama3Rope(_Rope):
    rope_type: Literal["llama3"]  # type: ignore[assignment]
    factor: Real
    low_freq_factor: Real
    high_freq_factor: Real
    original_max_position_embeddings: Size


class _Config(_Strict):
    """For the families of `llama_like`. A default here only makes its key optional."""

    transformers_version: str | None = None
    dtype: _Dtype = None
    torch_dtype: _Dtype = None
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size = 1
    head_dim: Size = 2
    max_position_embeddings: Size = 1
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Real = 1
    initializer_range: Annotated[Real, Field(le=1)] = 1
    router_aux_loss_coef: float = 0
    attention_dropout: float = 0
    pad_token_id: Id | None = None
    bos_token_id: Id | None = None
    eos_token_id: Id | list[Id] | None = None
    pretraining_tp: Size = 1
    chunk_size_feed_forward: Literal[0] = 0
    rope_theta: Real = 1
    rope_parameters: _Rope | _Llama3Rope | None = None
    rope_scaling: _Rope | _Llama3Rope | None = None
    sliding_window: Size | None = None
    max_window_layers: Id = 0
    layer_types: list[Literal["full_attention"]] | None = None
    decoder_sparse_step: Size = 1
    moe_intermediate_size: Size = 1
    num_experts_per_tok: Size = 1
    num_experts: Size = 1
    num_local_experts: Size = 1
    mlp_only_layers: list[Id] | None = None
    quantization_config: dict[str, Any] = {}
    use_cache: bool = True
    return_dict: bool = True
    output_hidden_states: bool = False
    is_encoder_decoder: Literal[False] = False
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    norm_topk_prob: bool = False
    output_router_logits: bool = False


class GenerationConfig(_Strict, extra="forbid"):
    transformers_version: str = ""
    from_model_config: bool = Field(False, alias="_from_model_config")
    bos_token_id: Id | None = None
    pad_token_id: Id | None = None
    eos_token_id: Id | list[Id] | None = None
    do_sample: bool = False
    use_cache: bool = True
    output_attentions: bool = False
    output_hidden_states: bool = False
    temperature: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    top_p: Annotated[Real, Field(le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Real | None = None
    max_new_tokens: Size | None = None
    max_length: Size | None = None


class _AddedToken(_Strict, extra="forbid"):
    kind: Literal["AddedToken"] = Field("AddedToken", alias="__type")
    content: str
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    single_word: bool = False
    special: bool = False


class TokenizerConfig(_Strict, extra="forbid"):
    tokenizer_class: Annotated[
        str, Field(pattern=r"^(TokenizersBackend|(PreTrained|Llama|Qwen2|GPT2)Tokenizer(Fast)?)$")
    ]
    backend: Literal["tokenizers"] = "tokenizers"
    added_tokens_decoder: dict[Annotated[str, Field(pattern=r"^[0-9]+$")], _AddedToken] = {}
    additional_special_tokens: list[str] = []
    extra_special_tokens: list[str] | Annotated[dict[str, str], Field(max_length=0)] = []
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    chat_template: str | None = None
    errors: Literal["replace"] = "replace"
    padding_side: Literal["left", "right"] = "left"
    truncation_side: Literal["left", "right"] = "left"
    model_input_names: list[str] = []
    model_max_length: Size = 1
    vocab_size: Size = 1
    add_bos_token: bool = False
    add_eos_token: bool = False
    add_prefix_space: bool = False
    clean_up_tokenization_spaces: bool = False
    split_special_tokens: bool = False
    spaces_between_special_tokens: bool = False
    use_default_system_prompt: bool = False
    legacy: bool = False
    is_local: bool = False
    local_files_only: bool = False


def is_ordinary_config(config: dict[str, Any]) -> bool:
    return (
        fits(_Config, config)
        and config.keys().isdisjoint(_UNUSUAL)
        and all(isinstance(config.get(key, 0.0), float) for key in _FRACTIONS)
        and config["hidden_size"] % config["num_attention_heads"] == 0
        and config.get("head_dim", config["hidden_size"] // config["num_attention_heads"]) % 2 == 0
        and (
            config.get("layer_types") is None
            or len(config["layer_types"]) == config["num_hidden_layers"]
        )
    )


def fits(schema: type[BaseModel], data: dict[str, Any]) -> bool:
    try:
        schema.model_validate(data)
    except ValidationError:
        return False
    return True
