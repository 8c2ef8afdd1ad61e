"""The class that vLLM builds: its own, or transformers' through its backend for those."""

from collections.abc import Iterator

from quantcheck._checkpoint.files import Checkpoint
from quantcheck._lint.meta_model import quietly
from quantcheck._lint.problems import Target
from quantcheck._options.vllm_names import known
from quantcheck._schema.problems import NEWEST, Problem, release_name

# vLLM tries each of these endings in place of another.
_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")


def class_problems(checkpoint: Checkpoint, target: Target) -> Iterator[Problem]:
    listed = checkpoint.config.get("architectures")
    names = list(map(str, listed)) if isinstance(listed, list) else []
    stems = [
        name.removesuffix(ending) for name in names for ending in _ENDINGS if name.endswith(ending)
    ]
    spellings = [*names, *(stem + ending for stem in stems for ending in _ENDINGS)]
    scopes = [known("classes")[spelling] for spelling in spellings if spelling in known("classes")]
    if any(map(target.is_in, scopes)) or "'AutoModel" in str(checkpoint.config.get("auto_map")):
        return
    vllm, usual = f"vLLM {release_name(target.release)}", _usual_class(checkpoint)
    fix = f'Set "architectures": ["{usual}"] in config.json.'
    if not names:
        message = f'config.json has no "architectures", so {vllm} finds no class that writes text.'
        fix = fix if usual else 'Copy "architectures" from the reference\'s config.json.'
        yield Problem("config-rejected", message, fix, effect="likely-crash")
        return
    lacks = f"{vllm} has no class {names[0]:.100}" + (
        f", which is in {scopes[0]}" if scopes else ""
    )
    if _has_transformers_fallback(names[0]):
        message = f"{lacks}. It falls back on transformers' own, which lint has no rules for."
        yield Problem("not-checked", message, "Run `quantcheck smoke`.", severity="info")
        return
    if scopes or usual in (None, *names):
        fix = "Serve it with a release or a plugin that has the class."
    message = f"{lacks}, and transformers has none that it can fall back on."
    # A later release than lint knows may have it.
    is_sure = target.release <= NEWEST or usual not in (None, *names)
    yield Problem(
        "config-rejected", message, fix, (), "fail" if is_sure else "warn", "likely-crash"
    )


def _usual_class(checkpoint: Checkpoint) -> str | None:
    from transformers.models.auto import modeling_auto as auto

    family = str(checkpoint.config.get("model_type"))
    tables = (
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    return next((table[family] for table in tables if family in table), None)


def _has_transformers_fallback(name: str) -> bool:
    """Whether vLLM's transformers backend can serve this class."""
    import transformers

    try:
        with quietly():
            found = getattr(transformers, name)
            return bool(found.is_backend_compatible() or found._can_set_attn_implementation())
    except Exception:  # It has no such class, or importing that one fails.
        return False
