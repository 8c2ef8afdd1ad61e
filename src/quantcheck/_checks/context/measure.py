"""Score the passphrase document where the reference has not."""

from quantcheck._checks import planning
from quantcheck._checks.context.records import ContextRecord
from quantcheck._checks.detokenizer import detokenize_scores
from quantcheck._checks.logits import scoring
from quantcheck._checks.session import Session


def compare(session: Session) -> None:
    if session.manifest.streamed:
        session.unless_skipped(_score_alone, "logits")


def smoke(session: Session) -> None:
    session.unless_skipped(_score_alone, "self-check")


def _score_alone(session: Session) -> None:
    inputs, found = session.inputs, session.of(ContextRecord)
    documents = planning.traffic_sequences(inputs.prompts, inputs.prompt_ids, [])
    for document in session.track("scoring a long text", documents):
        scoring.checked_prefill(session, [document], [])
        found.own_scores += scoring.scores_against(session, [document], None)
    detokenize_scores(session.tokenizer, documents, found.own_scores)
