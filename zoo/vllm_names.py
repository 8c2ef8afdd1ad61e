"""Read the names that each vLLM release knows from its wheel, without running any of it.

Give the wheel of the last patch of every minor release that lint knows.
"""

import argparse
import ast
import json
import re
import textwrap
import zipfile
from collections import defaultdict

from zoo.store import ROOT

OUT = ROOT / "src/quantcheck/_options/vllm_names.toml"


def _assigned(tree, pattern):
    for node in tree.body:
        target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]
        if isinstance(target, ast.Name) and re.fullmatch(pattern, target.id):
            yield node.value


def _strings(node):
    constants = (it.value for it in ast.walk(node) if isinstance(it, ast.Constant))
    return [it for it in constants if isinstance(it, str)]


def _flags(tree, having=""):
    for node in ast.walk(tree):
        adds = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument"
        if adds and having in ast.unparse(node):
            yield from (it for word in node.args for it in _strings(word))
        # A server's own flags are made from these classes' fields.
        if isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs") and not having:
            fields = (it.target.id for it in node.body if isinstance(it, ast.AnnAssign))
            yield from ("--" + name.replace("_", "-") for name in fields)


def names(wheel):
    def tree(pattern):
        paths = [it for it in wheel.namelist() if re.fullmatch(f"vllm/{pattern}.py", it)]
        return ast.parse("\n".join(wheel.read(it).decode() for it in paths))

    def literal(path, name):
        return [it for value in _assigned(tree(path), name) for it in _strings(value)]

    def flags(path, having=""):
        return {it for it in _flags(tree(path), having) if re.fullmatch(r"--\w[\w-]*", it)}

    tables = _assigned(tree("model_executor/models/registry"), r"_(?!PREVIOUSLY|OOT)\w+_MODELS")
    engine, server = "engine/arg_utils", r"entrypoints/\w+/cli_args"
    return {
        "classes": [key.value for it in tables for key in getattr(it, "keys", ()) if key],
        "quantization": literal(
            "model_executor/layers/quantization/__init__", "QuantizationMethods"
        ),
        "kv_cache_dtype": literal("config/cache", "CacheDType"),
        "engine_flags": flags(engine),
        "server_flags": flags(server),
        "flags_with_no_opposite": flags(f"({engine}|{server})", "store_true"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+")
    seen = defaultdict(lambda: defaultdict(list))
    for path in parser.parse_args().wheels:
        release = tuple(map(int, re.search(r"vllm-(\d+)\.(\d+)", path).groups()))
        for kind, found in names(zipfile.ZipFile(path)).items():
            assert found, f"{path} has no {kind}"
            for name in found:
                seen[kind][name].append(release)
    lines = ["# Written by scripts/vllm-names. A key is the first and last release with its names."]
    for kind, releases in seen.items():
        spans = defaultdict(list)
        for name, its in sorted(releases.items()):
            spans[min(its), max(its)].append(name)
        lines += ["", f"[{kind}]"]
        for span, its in sorted(spans.items()):
            key = json.dumps(" ".join("{}.{}".format(*it) for it in span))
            text = textwrap.fill(" ".join(its), 200, break_on_hyphens=False)
            lines.append(f'{key} = """{text}"""')
    OUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
