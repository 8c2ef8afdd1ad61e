"""KL, entropy, perplexity and agreement, straight from their definitions, in float64."""

import numpy as np
from scipy.special import entr, log_softmax, rel_entr, softmax


def kl_by_token(reference: np.ndarray, quantized: np.ndarray) -> np.ndarray:
    """KL(reference || quantized) in nats, from logits or logprobs [T, V]."""
    p, q = (
        np.exp(log_softmax(logits.astype(np.float64), axis=1)) for logits in (reference, quantized)
    )
    return rel_entr(p, q).sum(axis=1)


def entropy(logits: np.ndarray) -> np.ndarray:
    return entr(softmax(logits.astype(np.float64), axis=1)).sum(axis=1)


def perplexity(logits: np.ndarray, targets: np.ndarray) -> float:
    log_p = log_softmax(logits.astype(np.float64), axis=1)
    return float(np.exp(-log_p[np.arange(len(targets)), targets].mean()))


def top1_agreement(reference: np.ndarray, quantized: np.ndarray) -> float:
    return float((reference.argmax(axis=1) == quantized.argmax(axis=1)).mean())
