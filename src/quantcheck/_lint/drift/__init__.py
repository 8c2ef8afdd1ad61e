"""How QUANT differs from its reference, judged by meaning and not by spelling."""
