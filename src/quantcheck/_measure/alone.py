"""The passes that need no reference."""

from quantcheck._measure import logits, pictures, planning
from quantcheck._measure.albums import Album
from quantcheck._measure.conventions import find_conventions
from quantcheck._measure.generation import generate
from quantcheck._measure.session import Session
from quantcheck._measure.spelling import spell
from quantcheck._options.presets import Preset
from quantcheck._prompts.rows import Prompt
from quantcheck._schema.measurements import Measurements


def measure_alone(
    session: Session,
    prompts: list[Prompt],
    prompt_ids: list[list[int]],
    preset: Preset,
    album: Album,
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
    if album:
        with session.attempt("images"):
            album.require_whole()
            answers, sequences = pictures.answer(session, album, preset)
            found.answers += answers
            pictures.score_alone(session, album, sequences)
            found.ranges = session.ranges()
            session.ran("images")
    found.spellings = spell(session.tokenizer, everything, found.scores)
    return found
