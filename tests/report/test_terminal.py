"""What a narrow terminal does to long lines."""

import re
import shlex

import pytest

from quantcheck._report.terminal import as_text
from quantcheck._schema.report import Results
from tests.report.reports import example

FOLDER = "/mnt/" + "a-rather-long-folder/" * 6


@pytest.mark.parametrize("width", [60, 80, 100])
def test_a_long_path_keeps_its_end_on_the_verdicts_line(width):
    data = example()
    data["run"]["quantized"]["source"] = FOLDER + "model-w4a16"
    data["run"]["reference"]["source"] = FOLDER + "模型-bf16"
    first, second, *_ = as_text(Results.model_validate(data), width).splitlines()
    assert re.fullmatch(r" FAIL  ….*/model-w4a16", first)
    assert re.fullmatch(r" +against ….*/模型-bf16", second)


@pytest.mark.parametrize("width", range(50, 110, 7))
def test_no_number_is_cut_and_the_command_can_be_pasted(width):
    data, argv = example(), ["quantcheck", "repair", "org/a model's name", "out/model-w4a16"]
    argv += ["--out", "out/my repaired model", "--preset", "quick", "--max-kl", "0.2"]
    data["findings"][0]["repair"] = shlex.join(argv)
    text = as_text(Results.model_validate(data), width)
    assert re.search(r"^by kind +(\w[\w -]* [\d.]+(, |$))+…?$", text, re.M)
    command = re.search(r"Or run: ((.*\\\n)*.*)", text)[1]
    assert shlex.split(command.replace("\\\n", "")) == argv
