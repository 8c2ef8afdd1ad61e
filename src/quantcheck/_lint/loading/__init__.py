"""Whether the config, the model's class and the tokenizer will load.

transformers has the last word, but takes seconds to import. So files that are plainly ordinary are
passed without it, and any doubt goes to it. Fuzzing holds that shortcut to transformers' answers.
"""
