"""QUANT's run in an engine, with its reruns and its compiled pass, as the report's parts."""

from dataclasses import replace

from quantcheck._checkpoint.auxiliary import MTP_HEAD, VISION
from quantcheck._checks import crashes as engine
from quantcheck._checks.assessment import Assessment
from quantcheck._checks.compiled import rules as compiled
from quantcheck._checks.coverage import rules as coverage
from quantcheck._checks.evidence import Evidence
from quantcheck._checks.generation import structures
from quantcheck._checks.layers import loss_sources as loss
from quantcheck._checks.speculation import rules as speculation
from quantcheck._judge import figures, reruns
from quantcheck._schema.codes import CODES
from quantcheck._schema.measurements import RAN
from quantcheck._schema.problems import Problem


def read(evidence: Evidence) -> Assessment:
    diagnosis = reruns.concluded(evidence)
    if diagnosis is None:
        return Assessment()
    case, info = diagnosis.case, diagnosis.case.measured.engine
    # The gate has the last word on budgets.
    problems = [it for it in diagnosis.problems if CODES[it.code].shows_in != "budget"]
    if diagnosis.is_aligned and not any(it.blamed for it in problems):
        problems += loss.loss_sources(case)
    when_compiled, compiled_check = compiled.read(evidence)
    # One cause gives one finding.
    known = {problem.code for problem in problems}
    problems += [problem for problem in when_compiled if problem.code not in known]
    rejected, speculated, acceptance = speculation.read(evidence)
    problems += [
        *rejected,
        *engine.engine_notices(info),
        *engine.kernel_loss(case.measured),
    ]
    problems += [Problem("not-checked", note, "", severity="info") for note in case.measured.notes]
    checks = diagnosis.checks | compiled_check | speculated
    tables = figures.tables(case, diagnosis.attribution)
    tables["speculation"] = acceptance
    tables |= {"logits": diagnosis.logits, "generations": diagnosis.generations}
    tables["behaviours"] = structures.behaviours(diagnosis.generations, case.prompts)
    if case.manifest:
        tables["coverage"] = coverage.coverage(diagnosis, evidence.unchanged)
        checks["coverage"] = coverage.result(tables["coverage"])
    run = info.model_dump(
        include={"version", "device", "dtype", "kv_cache_dtype", "kernels", "emulated"}
    )
    loaded = info.model_dump(include={"dtype", "implementation"})
    run["quantized"] = evidence.run.quantized.model_copy(update=loaded)
    run["format"], run["basis"] = str(case.narrowest), case.basis.kind if case.manifest else None
    ran = {VISION: checks.get("images") == RAN, MTP_HEAD: acceptance is not None}
    parts = evidence.linted.side_parts if evidence.linted else []
    run["not_exercised"] = [it for it in parts if not ran.get(it)]
    named = [
        replace(it, modules=it.modules or tuple(dict.fromkeys(map(case.naming.module, it.sites))))
        for it in problems
    ]
    return Assessment(named, checks, tables, run, case.order)
