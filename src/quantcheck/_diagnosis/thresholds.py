"""Every threshold, with its evidence. reports/scorecard.md shows how they do together.

"Healthy" figures are from SmolLM2-135M-Instruct under the formats of scripts/zoo.
"""

# Probes. A projection is a defect when its error is this many times what its format should cost.
# Healthy GPTQ, which trades error on noise for accuracy on real inputs, comes closest.
PROBE_MARGIN = 3.5
# ...and never below this, which leaves room for 8-bit rows that hold an outlier.
LEAST_PROBE_LIMIT = 0.12
UNQUANTIZED_PROBE_LIMIT = 0.04
# Rounding leaves the gain at 1, and clipping lowers it by about the square of the error.
LEAST_GAIN_SHIFT = 0.06
GAIN_SHIFT_PER_SQUARED_ERROR = 3.0
# One row or one band of columns is a small sample, so it may stray further than the whole.
# Healthy GPTQ comes closest, in rows that write large activations: in SmolLM2-360M, one is at 3.1
# times the limit for the whole, with a shift in gain of 0.33. The probes set the largest aside.
ROW_MARGIN = 8.0
PART_MARGIN = 3.5
LEAST_PART_LIMIT = 0.5
# The shift in gain allowed is this, plus the expected error once for a band and twice for a row.
PART_GAIN_SHIFT = 0.22
# Rounded activations lose their faintest channels: healthy W8A8 has a row with a shift of 0.22.
ACTIVATION_GAIN_SHIFT = 0.18
# Bands in QUANT's own basis, against the median band. One is erased if it passes less than the
# first, and that counts only if each of the reference's passes more than the second.
ERASED_BAND, USED_BAND = 0.01, 0.1
# Real rows lose their outliers to a static activation scale that is too small.
REAL_GAIN_SHIFT = 0.25
# A fault that hits every layer alike shows in the median, which strays less than any one layer.
MEDIAN_MARGIN = 2.4
LEAST_MEDIAN_LIMIT = 0.07
# The cosine between the errors of v and o, or up and down, below which one undoes the other.
CANCELLING = -0.1
# A norm that moved this far with no reader making up for it is a defect.
NORM_CHANGE = 0.08
# An expert is three projections and an activation, probed with few rows.
EXPERT_MARGIN = 1.8
EXPERT_GAIN_SHIFT = 0.15

# Own error, for the typical token, against what the format should cost on real inputs.
OWN_ERROR_MARGIN = 6.0
LEAST_OWN_ERROR_LIMIT = 0.35
# Attention that rests on a sink outputs almost nothing, so small changes are large beside it:
# healthy W8A8 reaches 41% in one mixer, and healthy rotated int4 142%.
SUBLAYER_MARGIN = 3.0
# Error that is noise leaves the gain near 1. Healthy GPTQ goes down to 0.69 in one MLP.
OWN_GAIN_SHIFT = 0.6
UNQUANTIZED_OWN_ERROR_LIMIT = 0.12

# The same fault in more places than this is reported once.
MOST_SEPARATE_PLACES = 3

FP16_MAX = 65_504.0
# Other prompts reach other peaks, so a run in float16 wants this factor to spare.
FP16_HEADROOM = 2.0

# Mean KL on the reference's own answers: (warn above, fail above).
KL_BUDGET_8_BIT = (0.05, 0.25)
KL_BUDGET_NARROWER = (0.15, 1.0)

# Against a baseline. A regression stops a release, so chance may cause one in a hundred at most.
REGRESSION_SIGNIFICANCE = 0.01
# With fewer, even a rise in every prompt has a chance above that: 2 ** -6 is 0.016.
LEAST_PAIRED_PROMPTS = 7
# A pass must speak for most of what was run.
LEAST_PAIRED_SHARE = 0.5
# With enough prompts any rise is significant. By judgement, one of a tenth starts to matter.
MATERIAL_KL_RATIO = 1.1
# bf16 differs from itself by about 0.001 across engines, so a smaller rise than this is rounding.
KL_NOISE = 0.002
# A rise in a few prompts can't be significant across them. It warns once it doubles the mean.
UNEVEN_KL_RATIO = 2.0

# Decoding and prefill round differently, which moves KL by a part of itself.
DECODE_FACTOR = 2.0
DECODE_KL_ALLOWANCE = 0.1
DECODE_DRIFT_FACTOR = 1.5
DECODE_DRIFT_ALLOWANCE = 0.05

# A flag is blamed for high KL only if a rerun without it leaves no more than this share.
CURED_KL_SHARE = 0.5

# Quantization blurs the next-token distribution. Nothing healthy halves its entropy.
ENTROPY_COLLAPSE_RATIO = 0.5
LEAST_REFERENCE_ENTROPY = 0.1
# With no reference: nats on the built-in prose. Set by judgement and tried on one small model.
COLLAPSED_ENTROPY = 0.4
# Likewise for perplexity on that prose.
SALAD_PERPLEXITY = 500.0

# One answer.
LOOP_SHARE = 0.5
LEAST_LOOP_CHARACTERS = 12
LOOP_COMPRESSION = 3.5
# Mean -log p of a model's own tokens. Fluent greedy text stays near 1.
SALAD_SURPRISAL_GREEDY = 2.6
SALAD_SURPRISAL_SAMPLED = 4.5
SALAD_FOREIGN_SCRIPTS = 2
SALAD_DEBRIS = 0.15
LEAST_SALAD_TOKENS = 8
# Many answers. Lossy models loop more, so a symptom fails by itself only when it is the rule.
SIGNIFICANCE = 0.05
DEGENERATE_SHARE = 0.75
# With no reference to compare rates with.
NOTABLE_SHARE = 0.5

# The share of layers that the ignore list proposes to keep in 16 bits.
IGNORED_SHARE = 0.1
