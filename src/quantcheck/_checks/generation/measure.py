"""Free generation: greedy for every prompt, and seeded sampling for some."""

from collections.abc import Collection

from quantcheck._checks import planning
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.session import Session
from quantcheck._engines.interface import Completion, Request
from quantcheck._metrics.statistics import mean
from quantcheck._options.presets import SAMPLING_TEMPERATURE, Preset
from quantcheck._prompts.markers import answer_text
from quantcheck._prompts.rows import Prompt
from quantcheck._prompts.templates import mistral_files
from quantcheck._schema.measurements import Answer
from quantcheck._schema.tasks import Sampling


def record(session: Session) -> None:
    manifest = session.manifest
    if not manifest.streamed:
        manifest.answers = generate(session, manifest.prompts, manifest.prompt_ids, manifest.preset)


def compare(session: Session) -> None:
    generate_as_served(session)


def smoke(session: Session) -> None:
    inputs = session.inputs
    answers = generate(session, inputs.prompts, inputs.prompt_ids, inputs.preset)
    session.of(GenerationRecord).answers = answers


def generate_as_served(session: Session) -> None:
    """Generate from the recording's prompts, encoded with QUANT's own tokenizer and template."""
    manifest, found = session.manifest, session.found
    prompt_ids, outdated = list(manifest.prompt_ids), 0
    for index, prompt in enumerate(manifest.prompts):
        if prompt.images:
            continue
        whole, recorded = session.encoder.try_encode(prompt), prompt_ids[index]
        own = whole[: len(recorded)] if whole and prompt.messages is None else whole
        if own == recorded:
            continue
        with session.attempt("generation"):
            if _matches_current_reference(session, prompt, whole):
                outdated += 1
            else:
                found.of(GenerationRecord).reencoded_prompts.append(index)
        prompt_ids[index] = (own or recorded)[-(session.context - 2) :]
    if outdated:
        found.notes.append(
            f"The recording has {outdated} of its prompts as another release or other flags "
            "encoded them, and KL was measured on those. Record the reference again."
        )
    finished = planning.to_finish(manifest.prompts, manifest.answers)
    answers = generate(session, manifest.prompts, prompt_ids, manifest.preset, finished)
    found.of(GenerationRecord).answers = answers
    if session.encoder.parsers:
        found.of(GenerationRecord).parsed_reference = [
            _parsed(session, manifest.prompts[one.prompt], manifest.prompt_ids[one.prompt], one)
            for one in manifest.answers
        ]


def _matches_current_reference(session: Session, prompt: Prompt, own: list[int] | None) -> bool:
    """Whether the reference's files give the same ids as QUANT's, whatever was once recorded."""
    if (reference := session.reference_renderings) is None:
        return False
    if prompt.messages and reference.is_base_model and not session.encoder.is_base_model:
        # Early recordings left out Mistral's tokenizer file, and so have no template to compare.
        return bool(mistral_files(session.checkpoint.folder))
    return own in reference.of(prompt)


def generate(
    session: Session,
    prompts: list[Prompt],
    prompt_ids: list[list[int]],
    preset: Preset,
    finished: Collection[int] = (),
) -> list[Answer]:
    """Generate for the prompts that have no image.

    `finished` are the prompts whose reasoning the reference ran to its end, as QUANT then must.
    """
    ids_by_prompt = planning.to_answer(prompts, prompt_ids)
    if not ids_by_prompt:
        return []

    def run(stage: str, plan: list[tuple[int, bool, int]]) -> list[Answer]:
        requests = [
            Request(
                ids_by_prompt[index],
                min(limit, session.context - len(ids_by_prompt[index])),
                sampling=Sampling(temperature=SAMPLING_TEMPERATURE, seed=index)
                if sampled
                else None,
            )
            for index, sampled, limit in plan
        ]
        (completions,) = map(session.run, session.track(stage, [requests]))
        answers = (
            answer_of(session, index, request, completion)
            for (index, *_), request, completion in zip(plan, requests, completions, strict=True)
        )
        return [
            _parsed(session, prompts[answer.prompt], ids_by_prompt[answer.prompt], answer)
            for answer in answers
        ]

    plan = [(index, False, preset.max_new_tokens) for index in ids_by_prompt]
    sampled = planning.to_sample({index: prompts[index] for index in ids_by_prompt}, preset)
    plan += [(index, True, preset.max_new_tokens) for index in sampled]
    answers = run("generating", plan)
    # Greedy decoding makes healthy reasoning models loop, so these are sampled.
    long_runs = [
        (index, True, limit)
        for index in sorted({*finished, *planning.to_finish(prompts, answers)})
        if (limit := planning.reasoning_limit(prompts[index], preset))
    ]
    if long_runs:
        answers += run("reasoning to the end", long_runs)
    session.ran("generation")
    if any(prompts[index].messages for index in ids_by_prompt):
        session.of(GenerationRecord).is_base_model = session.encoder.is_base_model
    return answers


def _parsed(session: Session, prompt: Prompt, prompt_ids: list[int], answer: Answer) -> Answer:
    """Return an answer as the parsers in the flags read it, if those name any."""
    written = answer.token_ids[:-1] if answer.stopped else answer.token_ids
    if prompt.images or (parsed := session.encoder.parse(prompt, prompt_ids, written)) is None:
        return answer
    return answer.model_copy(update={"text": parsed.text, "parsed_calls": parsed.calls})


def answer_of(session: Session, prompt: int, request: Request, completion: Completion) -> Answer:
    return Answer(
        prompt=prompt,
        sampled=request.sampling is not None,
        token_ids=completion.token_ids,
        text=answer_text(session.tokenizer, request.token_ids, completion.token_ids),
        stopped=completion.stopped,
        surprisal=-mean(completion.logprobs),
    )
