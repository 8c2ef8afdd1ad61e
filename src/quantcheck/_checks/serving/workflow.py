"""The requests that a server is sent, in order."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from quantcheck._checks.planning import batched
from quantcheck._checks.serving.measure.answers import generate
from quantcheck._checks.serving.measure.conditions import check_conditions
from quantcheck._checks.serving.measure.observing import measure_scores
from quantcheck._checks.serving.measure.recorded import Rows, hidden_states
from quantcheck._checks.serving.measure.same_prompt import match_prompts
from quantcheck._checks.serving.measure.vocabulary import Vocabulary
from quantcheck._checks.steps import ServerRun
from quantcheck._engines.encoders import Renderings
from quantcheck._recording.manifest import Sequence
from quantcheck._scratch import scratch_folder


def on_server(run: ServerRun) -> None:
    server, reference = run.server, run.reference
    manifest = reference.recording.manifest if reference else None
    replies = generate(server, run.prompts, run.preset, manifest, run.on_progress)
    check_conditions(server, run.preset, run.on_progress)
    if reference is None or server.is_down:
        return
    recording, vocabulary = reference.recording, Vocabulary(reference.folder, reference.flags)
    renderings = Renderings(reference.folder, reference.flags)
    prompt_ids = match_prompts(server, recording.manifest, replies, vocabulary, renderings)
    # The answers to traffic prompts are judged by what they do, and not by the reference's scores.
    scored = [index for index in replies if not recording.manifest.prompts[index].traffic]
    replies = {index: replies[index] for index in scored}
    prompt_ids = {index: prompt_ids[index] for index in scored if index in prompt_ids}
    follow = partial(_hidden_states, reference.follow) if reference.follow else None
    measure_scores(server, recording, replies, prompt_ids, vocabulary, follow, run.on_progress)


def _hidden_states(
    follow: Callable[[list[Sequence], Path], None], sequences: list[Sequence]
) -> dict[int, Rows]:
    """Return the reference's last hidden states on the server's own text, by prompt."""
    with scratch_folder() as folder:
        follow(sequences, folder)
        return hidden_states(folder, batched(sequences))
