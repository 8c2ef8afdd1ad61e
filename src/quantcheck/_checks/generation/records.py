"""What free generation gave."""

from quantcheck._schema.measurements import Answer, Record


class GenerationRecord(Record):
    answers: list[Answer] = []
    # The reference's answers as the parsers in QUANT's flags read them, if those name any.
    parsed_reference: list[Answer] = []
    # The model has no chat template, so it continued its chats as text.
    is_base_model: bool = False
    # Prompts that QUANT's own tokenizer and template encode differently.
    reencoded_prompts: list[int] = []
