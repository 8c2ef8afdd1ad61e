"""The passes that need no reference."""

from quantcheck._checks import planning
from quantcheck._checks.detokenizer import spell
from quantcheck._checks.generation.measure import generate
from quantcheck._checks.layers.conventions import find_conventions
from quantcheck._checks.logits import measure as logits
from quantcheck._checks.session import Session
from quantcheck._checks.vision import measure as images
from quantcheck._checks.vision.processed_images import ProcessedImages
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Measurements


def measure_alone(
    session: Session,
    prompts: list[Prompt],
    prompt_ids: list[list[int]],
    preset: Preset,
    processed: ProcessedImages,
) -> Measurements:
    found = session.found
    found.answers = generate(session, prompts, prompt_ids, preset)
    find_conventions(session, "range")
    everything = planning.scored_sequences(prompts, prompt_ids, found.answers)
    with session.attempt("self-check", "range"):
        for batch in session.through("scoring", planning.batches(everything)):
            sequences = [everything[index] for index in batch]
            logits.checked_prefill(session, sequences, ["ranges"]).require("ranges")
            found.scores += logits.scores_of(session, sequences, None, watch_range=True)
        found.ranges = session.ranges()
        session.ran("self-check", "range")
    if processed:
        with session.attempt("images"):
            processed.require_whole()
            answers, sequences = images.answer(session, processed, preset)
            found.answers += answers
            images.score_alone(session, processed, sequences)
            found.ranges = session.ranges()
            session.ran("images")
    found.spellings = spell(session.tokenizer, everything, found.scores)
    return found
