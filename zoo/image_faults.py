"""Faults in SmolVLM's vision tower, connector and processor. See `faults.py` for the form."""

from zoo import faults

TOWER = "model.vision_model"
CONNECTOR = "model.connector.modality_projection.proj"
_PROJECTIONS = [
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    "mlp.fc1",
    "mlp.fc2",
]


def any_block(copy, rng):
    depth = copy.config["vision_config"]["num_hidden_layers"]
    return f"{TOWER}.encoder.layers.{rng.randrange(depth)}"


def any_projection(copy, rng):
    return f"{any_block(copy, rng)}.{rng.choice(_PROJECTIONS)}"


def any_norm(copy, rng):
    return f"{any_block(copy, rng)}.layer_norm{rng.choice('12')}"


def lost_inputs(copy, rng):
    weight = copy.tensors[f"{(module := any_projection(copy, rng))}.weight"]
    start = 128 * rng.randrange(weight.shape[1] // 128)
    weight[:, start : start + 128] = 0
    return [module]


def connector_rows_reversed(copy, _):
    for name in (f"{CONNECTOR}.{leaf}" for leaf in ("weight", "weight_scale")):
        copy.tensors[name] = copy.tensors[name].flip(0)
    return [CONNECTOR]


def positions_shifted(copy, rng):
    name = f"{TOWER}.embeddings.position_embedding"
    copy.tensors[f"{name}.weight"] = copy.tensors[f"{name}.weight"].roll(rng.randrange(1, 32), 0)
    return [name]


def other_pixels(copy, rng):
    changes = [{"do_rescale": False}, {"do_normalize": False}, {"image_std": [0.25] * 3}]
    copy.files["processor_config.json"]["image_processor"] |= rng.choice(changes)
    return []


def template_drops_the_image(copy, _):
    copy.texts["chat_template.jinja"] = copy.texts["chat_template.jinja"].replace("'<image>'", "''")
    return []


def processor_left_out(copy, _):
    copy.left_out.append("*processor_config.json")
    return []


HEALTHY = {"W8A8": ("w8a8", []), "W8A8, with its tower": ("w8a8+towers", [])}
BROKEN = [
    ("wrong scale", "a tower's scale x1.5", "w8a8+towers", faults.scaled(1.5, any_projection)),
    ("bad group", "128 inputs of a tower's projection zeroed", "w8a8+towers", lost_inputs),
    ("norm", "a tower's norm x1.5", "w8a8+towers", faults.scaled(1.5, any_norm)),
    ("connector", "the connector's rows reversed", "w8a8+towers", connector_rows_reversed),
    ("embedding", "the patches' positions shifted", "w8a8+towers", positions_shifted),
    ("pixels", "the processor's scaling changed", "w8a8", other_pixels),
    ("chat template", "the image dropped", "w8a8", template_drops_the_image),
    ("damaged file", "no processor", "w8a8", processor_left_out),
]
