"""A tensor is deleted, and a setting unset, only if it is known to do nothing."""

import pytest
import torch
from safetensors.torch import load_file

import quantcheck
from zoo import short, tiny
from zoo.editing import Copy

DOWN = "model.layers.1.mlp.down_proj"
OPTIONS = short.KEYWORDS | {"engine": "transformers"}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deleting") / "reference"
    return tiny.build("llama", folder, tiny.byte_tokenizer(), vocab_size=512)


@pytest.fixture
def w8a8(reference, changed):
    return changed(reference, lambda copy: copy.in_int8(".*_proj"))


def failures(folder):
    findings = quantcheck.lint(folder, progress=False).findings
    return {finding.code: finding for finding in findings if finding.severity == "fail"}


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_pre_quant_scale_is_not_repaired(
    engine_here, reference, w8a8, changed, tmp_path, has_reference
):
    name = f"{DOWN}.pre_quant_scale"
    broken = changed(w8a8, lambda copy: copy.tensors.update({name: torch.linspace(0.5, 2, 256)}))
    finding = failures(broken)["unexpected-tensor"]
    assert (finding.repair, "delete" in finding.fix.lower()) == (None, False)
    models = [reference, broken] if has_reference else [broken]
    report = quantcheck.repair(*models, out=tmp_path / "out", **OPTIONS)
    assert (report.exit_code, report.repair.changes) == (1, [])
    (unrepaired,) = report.repair.unmended
    assert (unrepaired.finding, name in unrepaired.reason) == ("unexpected-tensor", True)
    assert name in Copy(tmp_path / "out").tensors


@pytest.mark.parametrize(
    ("parameter", "tensor", "is_deleted"),
    [
        ("weight_observer.min_val", torch.tensor([-3.0]), True),
        ("observer_max", torch.tensor([3.0]), True),
        ("weight_zero_point", torch.zeros(128, 1, dtype=torch.int8), True),
        ("pre_quant_scale", torch.ones(256), True),
        ("placeholder", torch.ones(0), True),
        ("weight_zero_point", torch.ones(128, 1, dtype=torch.int8), False),
        ("weight_zero_point", torch.zeros(16, 1, dtype=torch.int32), False),
        ("input_quantizer._pre_quant_scale", torch.full((256,), 1.01), False),
        ("smooth_scale", torch.zeros(256), False),
        ("input_scale", torch.tensor([0.1]), False),
        ("lora_A.weight", torch.ones(8, 256), False),
        ("R4_input.weight", torch.ones(16, 16), False),
        ("perm", torch.arange(256).flip(0), False),
        ("observer_scale", torch.tensor([3.0]), False),
    ],
)
def test_an_unexpected_tensor_goes_only_by_its_name_or_its_values(
    one_round, w8a8, changed, parameter, tensor, is_deleted
):
    name = f"{DOWN}.{parameter}"
    out, changes, refused = one_round(
        changed(w8a8, lambda copy: copy.tensors.update({name: tensor}))
    )
    assert (name not in Copy(out).tensors, bool(changes)) == (is_deleted, is_deleted)
    assert list(failures(out)) == list(refused) == ([] if is_deleted else ["unexpected-tensor"])


def test_each_tensor_of_one_finding_is_judged_by_itself(one_round, w8a8, changed):
    names = [f"model.layers.{layer}.mlp.down_proj.pre_quant_scale" for layer in (0, 1)]
    scales = dict(zip(names, (torch.ones(256), torch.rand(256)), strict=True))
    out, _, refused = one_round(changed(w8a8, lambda copy: copy.tensors.update(scales)))
    assert [name in Copy(out).tensors for name in names] == [False, True]
    assert names[1] in refused["unexpected-tensor"]


def with_three_layers(copy):
    copy.config["num_hidden_layers"] = 3


def cut_to_three_layers(copy):
    with_three_layers(copy)
    copy.tensors = {name: tensor for name, tensor in copy.tensors.items() if ".3." not in name}


@pytest.mark.parametrize(
    ("change", "is_deleted"),
    [
        (None, False),
        (lambda _: None, False),
        (with_three_layers, False),
        (cut_to_three_layers, True),
    ],
    ids=["no reference", "it has four", "it has the same leftover", "it has three"],
)
def test_a_layer_past_the_configs_goes_only_if_the_reference_lacks_it(
    one_round, reference, w8a8, changed, change, is_deleted
):
    out, *_ = one_round(changed(w8a8, with_three_layers), change and changed(reference, change))
    kept = {name for name in Copy(w8a8).tensors if not (is_deleted and ".3." in name)}
    assert Copy(out).tensors.keys() == kept


def copies_of(name, folder):
    shards = map(load_file, sorted(folder.glob("*.safetensors")))
    return [shard[name] for shard in shards if name in shard]


@pytest.mark.parametrize(("factor", "left"), [(1, 1), (1.5, 2)])
def test_with_no_reference_only_an_equal_copy_goes(one_round, w8a8, changed, factor, left):
    name = f"{DOWN}.weight_scale"
    twice = changed(
        w8a8, lambda copy: copy.second_shard.update({name: copy.tensors[name] * factor})
    )
    out, _, refused = one_round(twice)
    assert len(copies_of(name, out)) == left
    assert list(failures(out)) == list(refused) == ["index-mismatch"][: left - 1]


@pytest.mark.parametrize("name", [f"{DOWN}.weight_scale", "model.norm.weight"])
def test_the_reference_shows_which_copy_is_stale(
    engine_here, reference, w8a8, changed, tmp_path, name
):
    # The index names the second.
    twice = changed(w8a8, lambda copy: copy.second_shard.update({name: copy.tensors[name] * 1.02}))
    assert " REF " in failures(twice)["index-mismatch"].repair
    report = quantcheck.repair(reference, twice, out=tmp_path / "out", max_kl=1e6, **OPTIONS)
    assert report.exit_code == 0, report
    (kept,) = copies_of(name, tmp_path / "out")
    assert kept.equal(Copy(w8a8).tensors[name])


def in_order(groups):
    return groups


@pytest.mark.parametrize(
    ("regroup", "is_unset"),
    [
        (in_order, True),
        (lambda groups: groups.flip(0), False),
        (lambda groups: torch.cat([groups[:1], groups[:-1]]), False),
        (None, False),
    ],
    ids=["in order", "reordered", "sorted, in uneven groups", "lost"],
)
def test_desc_act_is_unset_only_if_g_idx_shows_it_unused(
    one_round, tiny_quantized, changed, regroup, is_unset
):
    def change(copy):
        copy.quantization["desc_act"] = True
        groups = copy.tensors.pop(f"{DOWN}.g_idx")
        if regroup:
            copy.tensors[f"{DOWN}.g_idx"] = regroup(groups)

    out, _, refused = one_round(changed(tiny_quantized["gptq-export"], change))
    assert Copy(out).quantization["desc_act"] != is_unset
    assert (DOWN in refused.get("config-rejected", "")) != is_unset


@pytest.mark.parametrize(
    ("format", "parameters", "is_deleted"),
    [("dense", [], True), ("dense", ["bitmask"], False), ("sparse-24-bitmask", [], False)],
)
def test_a_sparsity_config_goes_only_if_no_weight_is_stored_sparse(
    one_round, w8a8, changed, format, parameters, is_deleted
):
    def change(copy):
        copy.quantization["sparsity_config"] = {"format": format, "targets": ["Linear"]}
        copy.tensors |= {
            f"{DOWN}.{parameter}": torch.ones(128, 32, dtype=torch.uint8)
            for parameter in parameters
        }

    out, _, refused = one_round(changed(w8a8, change))
    assert ("sparsity_config" not in Copy(out).quantization) == is_deleted
    assert ("config-rejected" not in refused) == is_deleted
