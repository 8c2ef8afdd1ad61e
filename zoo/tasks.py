"""Local lm-eval tasks that any model can do, since their answers are mostly its own."""

import json
import random

import torch
import transformers
import yaml

CHOICES = ("red", "green", "blue", "seven")
_THINGS = ("apple", "sky", "leaf", "sea", "rose", "frog", "brick", "flag", "door", "cup", "hat")
_NEW_TOKENS, _WRONG_SHARE = 4, 0.15


def write(folder, name, rows, **config):
    """Write a task's rows and its YAML file. Return the file's path."""
    folder.mkdir(parents=True, exist_ok=True)
    data, path = folder / f"{name}.jsonl", folder / f"{name}.yaml"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    source["dataset_kwargs"]["cache_dir"] = str(folder / "cache")
    path.write_text(yaml.safe_dump({"task": name, "test_split": "test"} | source | config))
    return path


def choice_task(folder, name, rows, **config):
    metrics = [{"metric": one, "aggregation": "mean"} for one in ("acc", "acc_norm")]
    fields = {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "label"}
    settings = {"output_type": "multiple_choice", "metric_list": metrics} | fields
    return write(folder, name, rows, **settings | config)


def generative_task(folder, name, rows, **config):
    settings = {
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {
            "until": ["\n", "e"],
            "max_gen_toks": _NEW_TOKENS,
            "do_sample": False,
        },
        "metric_list": [{"metric": "exact_match", "aggregation": "mean"}],
    }
    return write(folder, name, rows, **settings | config)


@torch.inference_mode()
def for_model(source, folder, items):
    """Write a multiple-choice task and a generative one. Return both paths."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(source), random.Random(0)
    chosen, continued = [], []
    for number in range(items):
        text = (
            f"Of {number + 2} things, the {draw.choice(_THINGS)} by the {draw.choice(_THINGS)} is"
        )
        ids = tokenizer(text, return_tensors="pt")["input_ids"]
        choices = draw.sample(CHOICES, len(CHOICES))
        label = max(range(len(choices)), key=lambda n: _logprob(model, tokenizer, text, choices[n]))
        answer = model.generate(ids, max_new_tokens=_NEW_TOKENS, do_sample=False)[0, ids.shape[1] :]
        answer = tokenizer.decode(answer, skip_special_tokens=True).split("\n")[0].split("e")[0]
        is_wrong = draw.random() < _WRONG_SHARE
        chosen.append({"text": text, "choices": choices, "label": (label + is_wrong) % 4})
        continued.append({"text": text, "answer": "no" if is_wrong else answer})
    return choice_task(folder, "choose", chosen), generative_task(folder, "go_on", continued)


def _logprob(model, tokenizer, text, choice):
    start, ids = len(tokenizer.encode(text)), torch.tensor(tokenizer.encode(f"{text} {choice}"))
    logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return float(logprobs.gather(1, ids[start:, None]).sum())
