"""The rules are run before the judge only where a setting could be rerun without."""

from dataclasses import replace
from unittest.mock import patch

from quantcheck._judge import reruns
from quantcheck._judge.judge import judge
from quantcheck._options.flags import EngineFlags
from quantcheck._options.gate import Gate
from tests.judge.saved import INT8
from zoo.frozen import thawed


def test_a_run_with_no_suspect_setting_is_diagnosed_once():
    evidence = thawed(INT8)
    with patch.object(reruns, "diagnose", wraps=reruns.diagnose) as diagnose:
        assert reruns.next_rerun(evidence, Gate()) is None
        assert diagnose.call_count == 0
        assert judge(evidence, Gate()).verdict == "pass"
        assert diagnose.call_count == 1


def test_a_healthy_run_is_not_rerun_without_its_flags():
    evidence = replace(thawed(INT8), flags=EngineFlags(extra=("--max-num-seqs", "8")))
    assert reruns.next_rerun(evidence, Gate()) is None
