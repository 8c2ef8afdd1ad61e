"""Reports whose sections are measured one at a time, perhaps on different machines."""

import os
import re

import torch


def write_section(report, opening, titles, title, lines):
    """The other sections stay as they are, and one that was never written says so."""
    machine = f"On {os.cpu_count()} cores with {torch.backends.cpu.get_cpu_capability()}."
    text = "\n".join([f"## {title}", "", f"{machine} {lines[0]}", *lines[1:], ""])
    print(text, flush=True)
    parts = re.split(r"\n(?=## )", report.read_text("utf-8"))[1:] if report.exists() else []
    by_title = {part.partition("\n")[0].removeprefix("## "): part for part in parts} | {title: text}
    kept = [by_title.get(name, f"## {name}\n\nThis has not been run.\n") for name in titles]
    report.write_text("\n".join([opening, *kept]), "utf-8")
