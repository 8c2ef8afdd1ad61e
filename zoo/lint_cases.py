"""For each lint rule, tiny checkpoints that it flags, and a twin of each that it passes.

The tests hold lint to these, and `scripts/lint-rules` holds them to real vLLM.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from zoo import faults
from zoo.editing import Copy

DOWN, K = "model.layers.1.mlp.down_proj", "model.layers.1.self_attn.k_proj"
NORM = "model.layers.2.input_layernorm"
EXPERTS, ROUTER = "model.layers.1.mlp.experts", "model.layers.1.mlp.gate"
RECIPES = ("w4a16", "awq-export", "gptq-export", "fp8", "nvfp4")
ARCHITECTURES = ("llama", "qwen3_moe", "qwen2_moe")


@dataclass
class Case:
    code: str
    what: str
    # A recipe for the tiny Llama, or an unquantized architecture.
    base: str
    fault: Callable
    module: str | None = None
    # Applied to the twin, and to the faulty one before its fault.
    prepare: Callable | None = None
    # Applied to the twin alone.
    repair: Callable | None = None
    severity: str = "fail"
    flags: dict = field(default_factory=dict)
    # lint is given the twin as its reference.
    is_drift: bool = False

    def build(self, source, folder):
        """The faulty checkpoint and its twin."""
        made = []
        for name, change in (("faulty", self.fault), ("twin", self.repair)):
            if self.prepare is None and change is None:
                made.append(source)
                continue
            copy = Copy(source)
            for step in filter(None, (self.prepare, change)):
                step(copy)
            made.append(copy.save(folder / name))
        return made


def setting(**changes):
    return lambda copy: copy.quantization.update(changes)


def weights_setting(**changes):
    return lambda copy: copy.quantization["config_groups"]["group_0"]["weights"].update(changes)


def tensor(name, change):
    return lambda copy: copy.tensors.update({name: change(copy.tensors.get(name))})


def without(name):
    return lambda copy: copy.tensors.pop(name)


def drawn(fault):
    return lambda copy: fault(copy, random.Random(0))


def ignoring(*entries):
    return lambda copy: copy.quantization["ignore"].extend(entries)


def config_in_its_own_file(copy):
    copy.files["quantize_config.json"] = copy.config.pop("quantization_config")


def k_alone_in_16_bits(copy):
    faults.in_16_bits(copy, K)
    copy.quantization["ignore"].append(K)


def harmless_extras(copy):
    copy.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    copy.tensors[f"{DOWN}.bias"] = torch.zeros(128)


def to_int8(copy, module):
    weight = copy.tensors[f"{module}.weight"].float()
    scale = weight.abs().amax(1, keepdim=True) / 127
    copy.tensors[f"{module}.weight"] = (weight / scale).round().to(torch.int8)
    copy.tensors[f"{module}.weight_scale"] = scale


def attention_in_int8(copy):
    """With the experts left alone, which a processor without AMX needs."""
    numbers = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {"targets": ["Linear"], "weights": numbers | {"strategy": "channel"}}
    group["input_activations"] = numbers | {"strategy": "token", "dynamic": True}
    copy.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.*"],
    }
    for layer in faults.every_layer(copy):
        for path in faults.ATTENTION:
            to_int8(copy, f"{layer}.{path}")


def one_expert_in_int8(copy):
    for name in ("gate_proj", "up_proj", "down_proj"):
        to_int8(copy, f"{EXPERTS}.3.{name}")


def mlp_cut_to(intermediate_size):
    def cut(copy):
        copy.config["intermediate_size"] = intermediate_size
        for name, tensor in copy.tensors.items():
            if name.endswith("weight_shape"):
                copy.tensors[name] = (
                    tensor.where(tensor != 256, intermediate_size) if ".mlp." in name else tensor
                )
            elif "down_proj" in name:
                copy.tensors[name] = tensor[:, : -(-tensor.shape[1] * intermediate_size // 256)]
            elif ".mlp." in name:
                copy.tensors[name] = tensor[:intermediate_size]

    return cut


def zeros_that_vary(copy):
    """The same weights, with the first outputs' codes and zero points both raised by one."""
    for leaf, part in (("qweight", (slice(None), slice(64))), ("qzeros", (slice(None), slice(8)))):
        faults.map_codes(
            copy.tensors[f"{DOWN}.{leaf}"][part], lambda codes: (codes + 1).clamp(max=15)
        )


def own_global_scale(copy):
    """The same weights, with a factor moved from the groups' scales into the global one."""
    for leaf in ("weight_scale", "weight_global_scale"):
        stored = copy.tensors[f"{K}.{leaf}"]
        copy.tensors[f"{K}.{leaf}"] = (stored.float() / 2).to(stored.dtype)


def loud(copy):
    copy.tensors["model.embed_tokens.weight"][:, 0] = 1e5


def second_stop_token(copy):
    copy.files["generation_config.json"]["eos_token_id"] = [2, 7]


def first_stop_token_alone(copy):
    copy.files["generation_config.json"]["eos_token_id"] = 2


def doubled_in_a_second_shard(copy):
    copy.second_shard[f"{DOWN}.weight_scale"] = 2 * copy.tensors[f"{DOWN}.weight_scale"]


def moved_to_a_second_shard(copy):
    copy.second_shard[f"{DOWN}.weight_scale"] = copy.tensors.pop(f"{DOWN}.weight_scale")


def smoothed_without_the_router(copy):
    factors = 2 ** torch.randn(128, generator=torch.Generator().manual_seed(0))
    copy.multiply("model.layers.1.post_attention_layernorm", 1 / factors)
    for expert in range(8):
        for name in ("gate_proj", "up_proj"):
            copy.multiply(f"{EXPERTS}.{expert}.{name}", factors)


def configured(**changes):
    return lambda copy: copy.config.update(changes)


def embedding_in_int8(copy):
    table = copy.tensors.pop("model.embed_tokens.weight").float()
    scale = table.abs().amax(1, keepdim=True) / 127
    codes = ((table / scale).round() + 128).to(torch.uint8)
    packed = {"weight_packed": codes.view(torch.int32), "weight_scale": scale.bfloat16()}
    copy.replace("model.embed_tokens", packed | {"weight_shape": torch.tensor(table.shape)})
    copy.tensors.setdefault("lm_head.weight", table.bfloat16())
    copy.config["tie_word_embeddings"] = False
    weights = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
    group = {"format": "pack-quantized", "targets": ["Embedding"], "weights": weights}
    copy.quantization["config_groups"]["table"] = group


def embedding_targeted_by_name(copy):
    copy.quantization["config_groups"]["table"]["targets"] = ["re:.*embed_tokens$"]


def saved_uncompressed(copy):
    for name, tensor in copy.tensors.items():
        if tensor.dtype == torch.float8_e4m3fn:
            copy.tensors[name] = (tensor.float() * copy.tensors[f"{name}_scale"]).bfloat16()
    for part in (copy.quantization, copy.quantization["config_groups"]["group_0"]):
        part["format"] = "dense"
    copy.quantization["quantization_status"] = "frozen"


def a_head_zeroed(copy):
    copy.tensors[f"{K}.weight"].view(torch.uint8)[32:64] = 0


CASES = [
    Case(
        "config-rejected",
        "A note on sparsity",
        "w4a16",
        setting(
            sparsity_config={
                "format": "dense",
                "sparsity_structure": "unstructured",
                "targets": ["Linear"],
            }
        ),
    ),
    Case("config-rejected", "A key that is not known", "w4a16", weights_setting(rounding="up")),
    Case("config-rejected", "No such class", "w4a16", configured(architectures=["MyLlama"])),
    Case("config-rejected", "A null epsilon", "w4a16", configured(rms_norm_eps=None)),
    Case("config-rejected", "No such dtype", "w4a16", configured(dtype="int9")),
    Case("config-rejected", "No such activation", "w4a16", configured(hidden_act="swoosh")),
    Case("damaged-file", "No tokenizer", "w4a16", lambda copy: copy.left_out.append("tokenizer*")),
    Case(
        "damaged-file",
        "A template that does not parse",
        "w4a16",
        lambda copy: copy.texts.update({"chat_template.jinja": "{% for it in messages %}"}),
    ),
    Case(
        "damaged-file",
        "A cut `generation_config.json`",
        "w4a16",
        lambda copy: copy.texts.update({"generation_config.json": '{"eos_token_id": [2,'}),
        prepare=second_stop_token,
    ),
    Case(
        "scheme-mismatch",
        "An embedding that is targeted by name",
        "w4a16",
        embedding_targeted_by_name,
        "model.embed_tokens",
        embedding_in_int8,
    ),
    Case(
        "scheme-mismatch",
        "Saved uncompressed",
        "fp8",
        saved_uncompressed,
        "model.layers.0.self_attn.q_proj",
    ),
    Case("bad-weights", "One head is zero", "fp8", a_head_zeroed, K, severity="warn"),
    Case(
        "config-drift",
        "`rope_scaling` beside `rope_parameters`",
        "w4a16",
        configured(rope_scaling={"rope_type": "linear", "factor": 8.0}),
        is_drift=True,
    ),
    Case(
        "prompt-drift",
        "An end token is appended",
        "w4a16",
        drawn(faults.tokenizer_appends_its_end),
        is_drift=True,
    ),
    Case("config-rejected", "`desc_act`", "gptq-export", setting(desc_act=True)),
    Case("config-rejected", "Asymmetric GPTQ", "gptq-export", setting(sym=False)),
    Case(
        "config-rejected",
        "A key is missing",
        "awq-export",
        lambda copy: copy.quantization.pop("zero_point"),
    ),
    Case("config-rejected", "A group activation order", "w4a16", weights_setting(actorder="group")),
    Case(
        "config-rejected",
        "Sparse compression",
        "w4a16",
        setting(sparsity_config={"format": "sparse-24-bitmask", "targets": ["Linear"]}),
    ),
    Case("config-rejected", "A pattern that is not one", "w4a16", ignoring("re:*gate")),
    Case(
        "config-rejected", "Only in `quantize_config.json`", "gptq-export", config_in_its_own_file
    ),
    Case("scheme-mismatch", "A quantized module is ignored", "w4a16", ignoring(DOWN), DOWN),
    Case(
        "scheme-mismatch",
        "`mlp.gate` catches `gate_up_proj`",
        "awq-export",
        setting(modules_to_not_convert=["mlp.gate"]),
        "model.layers.0.mlp.gate_proj",
    ),
    Case(
        "scheme-mismatch",
        "A 16-bit module is not listed, in int4",
        "w4a16",
        ignoring("down_proj"),
        DOWN,
        lambda copy: faults.in_16_bits(copy, DOWN),
        ignoring(DOWN),
    ),
    Case(
        "scheme-mismatch",
        "A 16-bit module is not listed, in FP8",
        "fp8",
        ignoring(),
        DOWN,
        lambda copy: faults.in_16_bits(copy, DOWN),
        ignoring(DOWN),
    ),
    Case(
        "scheme-mismatch",
        "No quantization config",
        "fp8",
        lambda copy: copy.config.pop("quantization_config"),
        "model.layers.0.self_attn.q_proj",
    ),
    Case("fused-mismatch", "k alone in 16 bits", "w4a16", k_alone_in_16_bits, K),
    Case(
        "mixed-experts",
        "One expert alone is quantized",
        "qwen3_moe",
        one_expert_in_int8,
        f"{EXPERTS}.0",
        attention_in_int8,
    ),
    Case(
        "quantized-router",
        "An int8 router",
        "qwen2_moe",
        lambda copy: to_int8(copy, ROUTER),
        ROUTER,
        attention_in_int8,
    ),
    Case("missing-tensor", "A scale", "w4a16", without(f"{DOWN}.weight_scale"), DOWN),
    Case("missing-tensor", "An input scale", "nvfp4", without(f"{DOWN}.input_global_scale"), DOWN),
    Case("missing-tensor", "A norm, quantized model", "w4a16", without(f"{NORM}.weight"), NORM),
    Case("missing-tensor", "A norm, 16-bit model", "llama", without(f"{NORM}.weight"), NORM),
    Case(
        "missing-tensor",
        "An expert's projection",
        "qwen3_moe",
        without(f"{EXPERTS}.5.up_proj.weight"),
        f"{EXPERTS}.5.up_proj",
    ),
    Case(
        "unexpected-tensor",
        "An observer's state",
        "w4a16",
        tensor(f"{K}.observer_max", lambda _: torch.ones(1)),
        K,
        repair=harmless_extras,
    ),
    Case(
        "unexpected-tensor",
        "More layers than the config has",
        "w4a16",
        lambda copy: copy.config.update(num_hidden_layers=3),
        "model.layers.3.input_layernorm",
    ),
    Case(
        "wrong-tensor",
        "Another group size",
        "w4a16",
        weights_setting(group_size=64),
        "model.layers.0.self_attn.q_proj",
    ),
    Case(
        "wrong-tensor",
        "Another vocabulary size",
        "w4a16",
        lambda copy: copy.config.update(vocab_size=49216),
        "model.embed_tokens",
    ),
    Case(
        "wrong-tensor",
        "FP8 stored as bytes",
        "fp8",
        tensor(f"{DOWN}.weight", lambda tensor: tensor.view(torch.uint8)),
        DOWN,
    ),
    Case(
        "index-mismatch",
        "A tensor in two shards",
        "w4a16",
        doubled_in_a_second_shard,
        DOWN,
        repair=moved_to_a_second_shard,
    ),
    Case(
        "kernel-shape",
        "240 inputs in groups of 32",
        "w4a16",
        mlp_cut_to(240),
        "model.layers.0.mlp.down_proj",
        repair=mlp_cut_to(192),
    ),
    Case(
        "tensor-parallel",
        "Two ranks split a group",
        "w4a16",
        mlp_cut_to(224),
        "model.layers.0.mlp.down_proj",
        flags={"tensor_parallel_size": 2},
    ),
    Case(
        "dtype-narrowed",
        "Activations of 100,000",
        "llama",
        lambda copy: copy.set_dtype("float16"),
        None,
        loud,
        severity="warn",
    ),
    Case("bad-scale", "NaN", "w4a16", lambda copy: copy.scales(DOWN)[3, 1].fill_(torch.nan), DOWN),
    Case("bad-scale", "Zero", "fp8", lambda copy: copy.multiply(DOWN, 0), DOWN),
    Case(
        "bad-scale",
        "An inverted global scale",
        "nvfp4",
        tensor(f"{DOWN}.weight_global_scale", torch.reciprocal),
        DOWN,
    ),
    Case(
        "bad-scale",
        "An input scale far too small",
        "nvfp4",
        tensor(f"{DOWN}.input_global_scale", lambda scale: scale * 1e6),
        DOWN,
        severity="warn",
    ),
    Case(
        "bad-zero-points",
        "All zero",
        "awq-export",
        tensor(f"{DOWN}.qzeros", torch.zeros_like),
        DOWN,
    ),
    Case("bad-zero-points", "Asymmetric, labelled symmetric", "gptq-export", zeros_that_vary, DOWN),
    Case("bad-weights", "Dead", "w4a16", tensor(f"{DOWN}.weight_packed", torch.zeros_like), DOWN),
    Case(
        "bad-weights",
        "Signed codes",
        "gptq-export",
        lambda copy: faults.map_codes(copy.tensors[f"{DOWN}.qweight"], lambda codes: codes ^ 8),
        DOWN,
    ),
    Case(
        "bad-weights",
        "An infinite norm",
        "w4a16",
        lambda copy: copy.tensors[f"{NORM}.weight"][5].fill_(-torch.inf),
        NORM,
    ),
    Case("unequal-global-scales", "k has its own", "nvfp4", own_global_scale, K),
    Case(
        "config-drift",
        "Another `rope_theta`",
        "w4a16",
        lambda copy: copy.config["rope_parameters"].update(rope_theta=50.0),
        is_drift=True,
    ),
    Case(
        "prompt-drift", "Another template", "w4a16", drawn(faults.changed_template), is_drift=True
    ),
    Case(
        "stop-token-lost",
        "One of two",
        "w4a16",
        first_stop_token_alone,
        None,
        second_stop_token,
        is_drift=True,
    ),
    Case(
        "defaults-drift",
        "A repetition penalty",
        "w4a16",
        lambda copy: copy.files["generation_config.json"].update(repetition_penalty=1.3),
        severity="warn",
        is_drift=True,
    ),
    Case(
        "tokenizer-truncates",
        "A saved limit",
        "w4a16",
        drawn(faults.saved_truncation),
        is_drift=True,
    ),
    Case(
        "tensor-drift",
        "The final norm",
        "w4a16",
        lambda copy: copy.multiply("model.norm", 1.5),
        "model.norm",
        is_drift=True,
    ),
    Case(
        "tensor-drift",
        "A router left out of smoothing",
        "qwen3_moe",
        smoothed_without_the_router,
        ROUTER,
        is_drift=True,
    ),
]
