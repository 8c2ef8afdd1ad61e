"""A loaded model, and its answer to each message."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from pydantic import BaseModel

from quantcheck._checkpoint.files import read_checkpoint
from quantcheck._checkpoint.locate import MANIFEST, Located
from quantcheck._errors import QuantcheckError, UnmeasurableError
from quantcheck._lint.run import survey_of
from quantcheck._live.buying import buy_back
from quantcheck._live.messages import Answer, Begin, BuyBack, Follow, Message, Restore
from quantcheck._live.restoring import Restorer
from quantcheck._measure import logits, planning, tracing
from quantcheck._measure.candidate import answer_as_users_ask
from quantcheck._measure.conventions import find_conventions
from quantcheck._measure.generation import generate
from quantcheck._measure.job import Job
from quantcheck._measure.probes import find_basis
from quantcheck._measure.spelling import spell_all
from quantcheck._measure.tasks import Starter
from quantcheck._mending.donor import Donor
from quantcheck._metrics.alignment import StreamMap
from quantcheck._prompts.encode import encode_to_fit
from quantcheck._prompts.rows import Prompt
from quantcheck._recording.manifest import Manifest
from quantcheck._recording.store import read_manifest
from quantcheck._recording.tensors import TensorFiles
from quantcheck._schema.measurements import Answer as Said
from quantcheck._schema.measurements import Measurements

# Unless --max-model-len says otherwise, a prompt may have this many tokens.
_LONGEST_PROMPT = 4096


class Desk:
    def __init__(self, job: Job, send: Callable[..., None]) -> None:
        assert job.recording is not None
        self._job, self._files = job, TensorFiles(job.recording)
        self._manifest, starter = read_manifest(job.recording), Starter(job, send)
        self._checkpoint = starter.checkpoint
        self._preset = job.preset.model_copy(update={"sampled_answers": 0})
        self._session = starter.start([*self._manifest.prompt_ids, [0] * _LONGEST_PROMPT])
        self._begun: tuple[Prompt, list[int], list[Said]] | None = None
        if not job.streamed:
            find_conventions(self._session)

    def answer(self, message: Message) -> BaseModel | None:
        match message:
            case Answer():
                return self._answer(message)
            case Begin():
                # What is wrong with the prompt is said when it is followed.
                with suppress(QuantcheckError, UnmeasurableError):
                    self._begun = (message.prompt, *self._generated(message.prompt))
                return None
            case Follow():
                return self._follow(read_manifest(message.folder), TensorFiles(message.folder))
            case Restore():
                return self._restorer.what_if(message.globs)
            case BuyBack():
                return buy_back(self._restorer, message.max_kl)

    def _generated(self, prompt: Prompt) -> tuple[list[int], list[Said]]:
        session, preset = self._session, self._preset
        ids = encode_to_fit(
            prompt,
            session.tokenizer,
            context=session.context,
            new_tokens=preset.max_new_tokens,
            vocabulary=self._checkpoint.size("vocab_size"),
        )
        return ids, [] if self._job.streamed else generate(session, [prompt], [ids], preset)

    def _answer(self, asked: Answer) -> Measurements:
        session, prompts, preset = self._session, [asked.prompt], self._preset
        ids, answers = self._generated(asked.prompt)
        sequences = planning.scored_sequences(prompts, [ids], answers)
        swept = logits.checked_prefill(session, sequences, ["record_layers"])
        hidden, files = session.take(swept, ["hidden"])["hidden"], TensorFiles(asked.folder)
        files.write("hidden-0", {"hidden": hidden[planning.scored_rows(sequences)[0]]})
        tracing.keep_streams(session, files, swept, sequences)
        kept = self._manifest.model_dump(include={"reference", "engine", "head_finish", "kl_floor"})
        own = {"prompts": prompts, "prompt_ids": [ids], "answers": answers, "sequences": sequences}
        manifest = Manifest(preset=preset, **kept, **own)
        (asked.folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        return Measurements(engine=session.info)

    def _follow(self, manifest: Manifest, files: TensorFiles) -> Measurements:
        session, (sequence,), basis = self._session, manifest.sequences, self._basis
        if len(sequence.token_ids) >= session.context:
            raise QuantcheckError(f"That is over QUANT's context of {session.context:,} tokens.")
        found = Measurements(engine=session.info)
        if self._begun and self._begun[:2] == (*manifest.prompts, *manifest.prompt_ids):
            found.answers = self._begun[2]
        else:
            answer_as_users_ask(session, manifest, found)
        swept = logits.checked_prefill(session, [sequence], ["record_layers"])
        rows, targets = planning.scored_rows([sequence])
        scored = logits.score(
            session, manifest, files.read("hidden-0")["hidden"], targets, rows=rows
        )
        found.scores, streams = logits.by_prompt([sequence], scored), files.read("traced-0")
        ids, scores = sequence.token_ids, found.scores[0]
        found.traces = [tracing.trace(session, ids, swept, streams, basis, scores)]
        spell_all(session.tokenizer, [sequence], [], found)
        return found

    @cached_property
    def _basis(self) -> StreamMap:
        """With this, QUANT is ready to be held against the recording."""
        for check in ("logits", "layers", "probes"):
            if why := self._manifest.skipped.get(check):
                raise UnmeasurableError(why)
        logits.send_head(self._session, self._files)
        return find_basis(self._session, self._manifest, self._files)[0]

    @cached_property
    def _restorer(self) -> Restorer:
        job = self._job
        assert job.reference_folder is not None
        reference = read_checkpoint(Located(self._manifest.reference.source, job.reference_folder))
        survey = survey_of(self._checkpoint, reference, trusts_code=job.flags.trusts_code)
        donor = Donor(survey, reference, self._manifest, self._files)
        return Restorer(self._session, self._manifest, self._files, donor, self._basis)
