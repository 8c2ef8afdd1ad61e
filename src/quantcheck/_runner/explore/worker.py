"""A model that stays loaded for `explore`, and its reply to each request."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from pydantic import BaseModel

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import MANIFEST, Located
from quantcheck._checks import planning
from quantcheck._checks.detokenizer import detokenize_scores
from quantcheck._checks.generation.measure import generate, generate_as_served
from quantcheck._checks.generation.records import GenerationRecord
from quantcheck._checks.inputs import ProcessedImages
from quantcheck._checks.layers import tracing
from quantcheck._checks.layers.capture import record_layers
from quantcheck._checks.layers.records import LayersRecord
from quantcheck._checks.logits import scoring
from quantcheck._checks.logits.records import LogitsRecord
from quantcheck._checks.probes.measure import find_basis
from quantcheck._checks.self_check.measure import find_conventions
from quantcheck._checks.session import Session
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._lint.run import module_map_of
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest
from quantcheck._repair.aligned_reference import AlignedReference
from quantcheck._repair.mixed_precision import search_precision
from quantcheck._repair.records import SearchPrecision
from quantcheck._repair.restoring import Restorer
from quantcheck._runner.explore.messages import (
    ComparePrompt,
    ExploreRequest,
    GenerateAhead,
    RecordPrompt,
    Restore,
)
from quantcheck._runner.images import process_for_both
from quantcheck._runner.job import Job
from quantcheck._runner.startup import EngineLauncher
from quantcheck._schema.measurements import Answer, Measurements

# Unless --max-model-len says otherwise, a prompt may have this many tokens.
_LONGEST_PROMPT = 4096
_OF_THE_MODEL = {"reference", "engine", "head_finish", "kl_floor"}


class ExploreWorker:
    def __init__(self, job: Job, send: Callable[..., None]) -> None:
        assert job.recording is not None
        self._job, manifest, starter = job, read_manifest(job.recording), EngineLauncher(job, send)
        self._preset = job.preset.model_copy(update={"sampled_answers": 0})
        # The job has prompts only if their images are to be scored, on the reference's pixels.
        context = job.flags.max_model_len or starter.checkpoint.context
        processed_sets = (
            process_for_both(job, context, manifest)
            if job.prompts
            else (ProcessedImages(), ProcessedImages())
        )
        self._images = processed_sets[1]
        started = starter.start([*manifest.prompt_ids, [0] * _LONGEST_PROMPT], *processed_sets)
        self._session = started.against(manifest, job.recording)
        self._begun: tuple[Prompt, list[int], list[Answer]] | None = None
        if not job.disk_offload:
            find_conventions(self._session)

    def handle(self, message: ExploreRequest) -> BaseModel | None:
        match message:
            case RecordPrompt():
                return self._lead(message)
            case GenerateAhead():
                # An error in the prompt is reported by the ComparePrompt that follows.
                with suppress(QuantcheckError, UnmeasurableError):
                    self._begun = (message.prompt, *self._generated(message.prompt))
                return None
            case ComparePrompt():
                return self._follow(
                    self._aligned.against(read_manifest(message.folder), message.folder)
                )
            case Restore():
                return self._restorer.what_if(message.globs)
            case SearchPrecision():
                return search_precision(self._restorer, message)

    def _generated(self, prompt: Prompt) -> tuple[list[int], list[Answer]]:
        session, preset = self._session, self._preset
        ids = session.encoder.encode_to_fit(
            prompt,
            context=session.context,
            new_tokens=preset.max_new_tokens,
            vocabulary=session.checkpoint.size("vocab_size"),
        )
        return ids, [] if self._job.disk_offload else generate(session, [prompt], [ids], preset)

    def _lead(self, asked: RecordPrompt) -> Measurements:
        prompts, (ids, answers) = [asked.prompt], self._generated(asked.prompt)
        sequences = planning.scored_sequences(prompts, [ids], answers)
        kept = self._session.manifest.model_dump(include=_OF_THE_MODEL)
        own = {"prompts": prompts, "prompt_ids": [ids], "answers": answers, "sequences": sequences}
        manifest = Manifest(preset=self._preset, **kept, **own)
        session = self._session.against(manifest, asked.folder)
        captured = scoring.checked_prefill(session, sequences, [record_layers()])
        scoring.store_hidden(session, session.take(captured, ["hidden"])["hidden"], sequences, 0)
        tracing.store_streams(session, captured, sequences)
        (asked.folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        return session.found

    def _follow(self, session: Session) -> Measurements:
        manifest, found, (sequence,) = session.manifest, session.found, session.manifest.sequences
        if len(sequence.token_ids) >= session.context:
            raise QuantcheckError(f"That is over QUANT's context of {session.context:,} tokens.")
        if self._begun and self._begun[:2] == (*manifest.prompts, *manifest.prompt_ids):
            found.of(GenerationRecord).answers = self._begun[2]
        else:
            generate_as_served(session)
        captured = scoring.checked_prefill(session, [sequence], [record_layers()])
        found.of(LogitsRecord).scores = scoring.scores_of(session, [sequence], 0)
        streams = session.files.read("traced-0")
        found.of(LayersRecord).traces = [
            tracing.trace(
                session, sequence.token_ids, captured, streams, found.of(LogitsRecord).scores[0]
            )
        ]
        found.of(LogitsRecord).spellings = detokenize_scores(
            session.tokenizer, [sequence], found.of(LogitsRecord).scores
        )
        return found

    @cached_property
    def _aligned(self) -> Session:
        """QUANT's session, once it has the reference's `lm_head` and its own basis is found."""
        for check in ("logits", "layers", "probes"):
            if why := self._session.manifest.skipped.get(check):
                raise UnmeasurableError(why)
        scoring.send_lm_head(self._session)
        find_basis(self._session)
        return self._session

    @cached_property
    def _restorer(self) -> Restorer:
        job, session, manifest = self._job, self._aligned, self._session.manifest
        assert job.reference_folder is not None
        reference = read_checkpoint(Located(manifest.reference.source, job.reference_folder))
        module_map = module_map_of(session.checkpoint, reference, trusts_code=job.flags.trusts_code)
        return Restorer(
            session, AlignedReference(module_map, reference, manifest, session.files), self._images
        )
