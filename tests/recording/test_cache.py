import pytest

from tests.zoo import short


@pytest.fixture
def was_cached(compare_here, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE", str(tmp_path / "cache"))

    def compare(reference=None, **keywords):
        reference = reference or tiny_model()
        report = compare_here(reference, reference, **keywords)
        assert report["verdict"] == "pass"
        return report["run"]["reference_cached"]

    return compare


def test_the_reference_runs_again_only_when_its_result_could_differ(
    was_cached, tiny_model, changed
):
    assert not was_cached()
    assert was_cached()
    assert was_cached(dtype="float32")
    assert not was_cached(max_new_tokens=3)
    assert not was_cached(prompts=short.ROWS[:2])
    assert not was_cached(changed(tiny_model(), lambda copy: copy.multiply("model.norm", 2)))
    assert not was_cached(no_cache=True)


def test_a_damaged_recording_is_made_again(was_cached, tmp_path):
    was_cached()
    (hidden,) = tmp_path.glob("cache/recordings/*/hidden-0.safetensors")
    hidden.write_bytes(hidden.read_bytes()[:-2] + b"\x00\x7f")
    assert not was_cached()
    assert was_cached()


def test_no_cache_keeps_nothing(was_cached, tmp_path):
    was_cached(no_cache=True)
    assert list(tmp_path.glob("cache/recordings/*")) == []
