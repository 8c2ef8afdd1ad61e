"""Read the names that each vLLM release knows from its wheel, without running any of it.

Give the wheel of a new minor release's last patch. Its names are added to those that lint has.
"""

import argparse
import ast
import json
import re
import textwrap
import tomllib
import zipfile
from collections import defaultdict

from quantcheck._schema.problems import release_of
from zoo.store import ROOT

OUT = ROOT / "src/quantcheck/_options/vllm_names.toml"


def _assigned(tree, pattern):
    for node in tree.body:
        target = getattr(node, "target", None) or getattr(node, "targets", [None])[0]
        if isinstance(target, ast.Name) and re.fullmatch(pattern, target.id):
            yield node.value


def _strings(node):
    constants = (child.value for child in ast.walk(node) if isinstance(child, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _flags(tree, having=""):
    for node in ast.walk(tree):
        adds = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument"
        if adds and having in ast.unparse(node):
            yield from (string for argument in node.args for string in _strings(argument))
        # A server's own flags are made from these classes' fields.
        if isinstance(node, ast.ClassDef) and node.name.endswith("FrontendArgs") and not having:
            fields = (field.target.id for field in node.body if isinstance(field, ast.AnnAssign))
            yield from ("--" + name.replace("_", "-") for name in fields)


def names(wheel):
    def tree(pattern):
        paths = [path for path in wheel.namelist() if re.fullmatch(f"vllm/{pattern}.py", path)]
        return ast.parse("\n".join(wheel.read(path).decode() for path in paths))

    def literal(path, name):
        return [string for value in _assigned(tree(path), name) for string in _strings(value)]

    def flags(path, having=""):
        return {flag for flag in _flags(tree(path), having) if re.fullmatch(r"--\w[\w-]*", flag)}

    tables = _assigned(tree("model_executor/models/registry"), r"_(?!PREVIOUSLY|OOT)\w+_MODELS")
    engine, server = "engine/arg_utils", r"entrypoints/\w+/cli_args"
    return {
        "classes": [key.value for table in tables for key in getattr(table, "keys", ()) if key],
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
    for kind, spans in tomllib.loads(OUT.read_text()).items():
        for span, listed in spans.items():
            for name in listed.split():
                seen[kind][name] += map(release_of, span.split())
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
            key = json.dumps(" ".join("{}.{}".format(*release) for release in span))
            text = textwrap.fill(" ".join(its), 200, break_on_hyphens=False)
            lines.append(f'{key} = """{text}"""')
    OUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
