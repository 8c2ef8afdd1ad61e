"""Every threshold that can change a verdict, with its evidence.

reports/scorecard.md shows how they do together. "Healthy" figures are from SmolLM2-135M-Instruct
under the formats of scripts/zoo.
"""

# The self-check.
# Two computations of one bf16 logit may be two steps apart, and a step is 2^-7 of its size or less.
LOGIT_ROUNDING, LEAST_LOGPROB_TOLERANCE = 2.0**-6, 0.05
REBUILT_KL = 0.002
# What stands for a suppressed token's logprob of -inf. Its probability is 0 in any sum, and a token
# that only QUANT suppresses costs in proportion to the reference's probability.
SUPPRESSED_LOGPROB = -100.0
# Replaying the reference's residual stream into itself must give no more than rounding.
REPLAY_NOISE = 0.08
# Ranks compute the same residual stream from the same sums, so only rounding may differ.
RANKS_AGREE = 0.01
# A layer does not read an input if noise in it moves the output by less than this. One that is
# read moves it by 100% or more, and a kernel's own noise by a few percent.
UNREAD_INPUT = 0.3
# A planted change is found if it moves its layer by this much more than the engine's noise does.
LEAST_PLANTED_ERROR = 0.02
# An error is the engine's own noise up to this multiple of what two runs differ by.
NOISE_MARGIN = 2.0
# Limits follow the noise up to this. Beyond it, they would pass a projection that is lost.
MOST_NOISE = 0.3

# What a format should cost.
# Peak over RMS in a whole row of trained weights, whose tails are heavier than a Gaussian's.
ROW_CREST = 5.0
# The same for probe inputs, whose channels are tempered.
PROBE_CREST = 5.0
# A larger group has the tails of a whole row.
WIDEST_GROUP = 256
# Rounding to 3 mantissa bits, and to FP4's eight magnitudes with a scale for each small group.
FLOAT_ERROR = {8: 0.027, 6: 0.04, 4: 0.11}
SIXTEEN_BIT_ERROR = 0.003
MOST_AMPLIFICATION = 4.0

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
# Real inputs lose their outliers to a static activation scale that is too small.
REAL_GAIN_SHIFT = 0.25
# Clipping that takes a probe to its limit lowers the gain by about 0.06. From this on, the
# files are read to tell it from a fault in the weights.
CLIPPED_GAIN_SHIFT = 0.02
# A fault that hits every layer alike shows in the median, which strays less than any one layer.
MEDIAN_MARGIN = 2.4
LEAST_MEDIAN_LIMIT = 0.07
# The cosine between the errors of v and o, or up and down, below which one undoes the other.
CANCELLING = -0.1
# A norm that moved this far with no reader making up for it is a defect.
NORM_CHANGE = 0.08
# An expert is three projections and an activation, probed with few rows.
EXPERT_PROJECTIONS, EXPERT_MARGIN, EXPERT_GAIN_SHIFT = 3, 1.8, 0.15
# An expert whose outputs are healthy can't have a projection that is this far off.
MISREAD_ERROR = 0.7
DEAD_GAIN, MOST_IS_THERE = 0.02, 0.5
# In SmolLM2-360M, the outputs that healthy GPTQ distorts peak at 150 to 1,700 times the median
# output's peak, and keep those peaks within 6%.
MASSIVE_PEAK, MASSIVE_KEPT_WITHIN, MOST_MASSIVE_SHARE = 50.0, 0.15, 0.01
# Noise follows each channel's real size, so that static activation scales read it properly, but
# only up to this multiple of the median: an outlier channel would otherwise hide all the others.
LOUDEST_CHANNEL = 3.0
# Below this, two norms are the same but for rounding.
SAME_NORM = 0.01
# Inputs come from a norm if, with it undone, their RMS is this close to 1. FP8 moves it about 1%.
NORMALIZED_WITHIN = 0.03
# A bias is judged against its own size, or against this share of the outputs if that is more.
LEAST_BIAS = 0.25
# Two embeddings are the same but for quantization within this error: int4 costs about half of it.
SAME_TABLE, SAME_SCALE = 0.25, 0.03
# Embeddings with less than this share of their mean variance along a direction don't place it.
OPEN_DIRECTION = 1e-4
# A basis was not aligned if the model works and most probes are wild, or if sibling projections
# leave no more than this share of their error in their sublayer's output.
WILD_ERROR, CANCELLED_SHARE = 1.0, 0.5
# The files are to blame if they give this share of the engine's error.
STORED_AGREES = 0.7

# Own error, for the typical token, against what the format should cost on real inputs.
OWN_ERROR_MARGIN = 6.0
LEAST_OWN_ERROR_LIMIT = 0.35
# Attention that rests on a sink outputs almost nothing, so small changes are large beside it:
# healthy W8A8 reaches 41% in one attention block, and healthy rotated int4 142%.
SUBLAYER_MARGIN = 3.0
# Error that is noise leaves the gain near 1. Healthy GPTQ goes down to 0.69 in one MLP.
OWN_GAIN_SHIFT = 0.6
UNQUANTIZED_OWN_ERROR_LIMIT = 0.12
# A bf16 residual stream is rounded by about 0.2% at each step. Against an update that is a small
# part of it, that alone would read as a large error, so an update counts as this share or more.
SMALLEST_UPDATE = 0.05

# The same fault in more places than this is reported once.
MOST_SEPARATE_PLACES = 3

FP16_MAX = 65_504.0
# Other prompts reach other peaks, so a run in float16 wants this factor to spare.
FP16_HEADROOM = 2.0
# QUANT's peak may be this much above the reference's, and overflow where that does not.
PEAK_SPREAD = 1.25

# Mean KL over the RTN baseline's: (warn above, fail above). reports/rtn.md has how near the
# baseline comes to real RTN exports. Below the second figure, no ratio fails.
KL_OVER_RTN, LEAST_FAILING_KL = (1.5, 5.0), 0.02
# The KL of an error in float inputs, over that of the same error in the weights. A weight's is the
# same at every token, so attention can't average it away. NVFP4 has 0.70 and FP8 0.75.
FLOAT_INPUTS_WEIGHT = 0.7
# Significance is tested on blocks of so many tokens, since neighbours are not independent.
RTN_BLOCK_TOKENS, LEAST_RTN_BLOCKS = 8, 4
# The probability from which the reference is confident of its top token.
CONFIDENT = 0.9

# Ceilings on mean KL, whatever RTN would cost: (warn above, fail above). Healthy exports reach
# 0.051 at 8 bits and 0.60 at 4.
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
# An estimate from a server's top tokens may be this many times the exact KL.
ESTIMATE_RATIO = 1.15
# A rise in a few prompts can't be significant across them. It warns once it doubles the mean.
UNEVEN_KL_RATIO = 2.0

# A task's significant regression warns if its recovery is under the first, and fails if all of its
# interval is under the second. Set by judgement.
TASK_RECOVERY = (0.99, 0.9)

# The share of the reference's acceptance rate that speculation must keep: (warn below, fail below).
# Set by judgement.
ACCEPTANCE_KEPT = (0.8, 0.5)

# Decoding and prefill round differently, which moves KL by a part of itself.
DECODE_FACTOR = 2.0
DECODE_KL_ALLOWANCE = 0.1
# Where QUANT fails, this much in the reference shows the engine's part. One fault can leave the two
# on either side of the allowance: a tiny LFM2's reference is at 0.104.
SHARED_DECODE_KL = 0.05
DECODE_DRIFT_FACTOR = 1.5
DECODE_DRIFT_ALLOWANCE = 0.05
# One token's KL can jump on rounding alone, so this share of at least so many must be high.
DECODE_HIGH_SHARE, LEAST_DECODE_TOKENS = 1 / 3, 8

# A server against itself. A request is off if its KL from its control is above the first, plus the
# second times the typical KL of the quietest other condition. This share of them is a defect.
CONDITION_KL, CONDITION_FACTOR, CONDITION_SHARE = 0.15, 4.0, 0.5
# Below this, the same kernels gave the same numbers, which says nothing of how they round.
SAME_ANSWER_KL = 1e-5
# No rounding gives this, so two faults can't hide each other. Nor does a long text before a count.
GROSS_KL = 0.6
# A server's own answers, scored by the reference or by its prompt logprobs. Their mean KL may be
# the first, plus the second times what its prompt logprobs and the reference's floor predict. Two
# sets of independent rounding errors are twice as far from each other as from the reference.
# Served on a CPU, SmolLM2 in int4 has a KL of 0.26, and is 0.000 from its own prompt logprobs.
ANSWER_KL, ANSWER_FACTOR = 0.03, 2.0
# A mean must be this many standard errors past its limit, so that no single token fails a server.
ANSWER_STANDARD_ERRORS = 2.0
# Nats by which a greedy token may typically trail the likeliest, where logprobs show that the
# distribution is right. It leaves room for a repetition penalty that can't be switched off.
# One of 1.1 costs that model 0.25.
ANSWER_REGRET = 0.3
# An answer stopped early if every stop token trails the likeliest token by this many nats.
# That model's own stops trail by 0, and stops after two tokens by 4 to 32.
STOP_REGRET = 4.0
# With nothing to score it by: an answer of up to this many bytes is cut short if it has no more
# than this many words, or ends in mid-sentence.
SHORT_ANSWER_BYTES, SHORT_ANSWER_WORDS = 40, 2

# A stream differs if it leaves, in so many rounds, what every unstreamed answer agrees on. A server
# that is only nondeterministic does that about once in 1,716 times at worst: 13 choose 6.
STREAM_ROUNDS = 6

# A long text. KL has jumped if, in blocks of so many tokens and with so many on either side, its
# median rises by this ratio, to this or more.
JUMP_BLOCK_TOKENS, LEAST_JUMP_BLOCKS, JUMP_RATIO, LEAST_JUMP_KL = 32, 4, 4.0, 0.05
# Nats for each word of a passphrase: (recalled up to, lost from). One that is not in view costs 7
# or more.
RECALL_NATS = (2.0, 5.0)

# A symptom is put under a defect that accounts for this share of the loss. A broken budget needs
# the share that it is broken by.
CAUSE_SHARE = 0.5
# Where a layer's own error is over this share of its squared drift, what is left is too uncertain
# to show how it scales earlier errors: the one is an RMS, the other a median. Set by judgement.
DOMINANT_OWN_ERROR = 0.5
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
# Any long text compresses well, so only this many of its last characters are tried. A loop of as
# many characters counts, however long the answer.
LOOP_WINDOW = 2000
# One token this often is a stuck answer, or less often if the answer holds nothing else.
LEAST_STUCK_REPEATS, LEAST_WHOLE_REPEATS = 16, 4
# Mean -log p of a model's own tokens. Fluent greedy text stays near 1.
SALAD_SURPRISAL_GREEDY = 2.6
SALAD_SURPRISAL_SAMPLED = 4.5
SALAD_FOREIGN_SCRIPTS = 2
SALAD_DEBRIS = 0.15
LEAST_SALAD_TOKENS = 8
# One reply in thousands fails a soak, so garbage takes more: mathematics has two such scripts. A
# reply of fewer tokens or characters than the second is too short to tell.
GARBAGE_FOREIGN_SCRIPTS, LEAST_GARBAGE_LENGTH = 3, 16
# An answer to a prompt with tools, with this many tokens and no text, held a call that was dropped.
LEAST_CALL_TOKENS = 8
# A reference that only just made the limit says nothing about stopping.
EARLY_STOP = 0.5
# Many answers. Lossy models loop more, so a symptom fails by itself only when it is the rule.
SIGNIFICANCE = 0.05
DEGENERATE_SHARE = 0.75
# ...and this share of the degenerate answers have that symptom.
SYMPTOM_SHARE = 0.25
# A lossy model may well be wordier on one prompt, so not stopping takes this many answers.
LEAST_FAIR_ANSWERS = 4
# One stuck answer warns. Two or more fail, if they are this share of the answers.
STUCK_SHARE = 0.1
# With no reference to compare rates with.
NOTABLE_SHARE = 0.5

# A tensor is unchanged if it differs by no more than a cast to another 16-bit float does, or by
# what another order of summing does to its sketch.
DTYPE_ROUNDING, SKETCH_ROUNDING = 2.0**-8, 1e-6

# The `weights` check. A step is the gap between two neighbouring values of a matrix's format. These
# were set on SmolLM2-135M in 37 recipes. "GPTQ" is the worst of those that use it.
# Rounding to nearest errs by half a step. Quantizers divide in bf16, which adds up to this share of
# a weight's size.
HALF_STEP, ARITHMETIC_SLACK = 0.51, 2.0**-7
# A stored scale sets the step within this factor of what its group's range needs. MXFP4's powers
# of two come closest.
STEP_SPREAD = 2.0
# A row counts as at least this share of the typical row.
FAINTEST_ROW = 0.1
# An unquantized matrix's step, as a share of its row's RMS, which is about int8's. And the error
# from which one of its rows is lost, where a rotation keeps it from being held to that step.
PLAIN_STEP, PLAIN_ROW = 0.03, 0.1
# A search for a scale may shrink a group's range, by 20 times at most in llm-compressor. Tuned
# AutoRound clips 2% of a matrix by over a step, and a scale that is half its size clips 20%.
DEEPEST_CLIP, CLIPPED_SHARE = 32.0, 0.2
# A matrix was rounded to nearest if this share of its rows, or its columns, is within half a step.
NEAREST_SHARE = 0.75
# So was its recipe, if no more than the first share of like modules looks calibrated, and the
# second share of its format's matrices has no weight over a step off.
CALIBRATED_PEERS, CLEAN_PEERS = 0.02, 0.5
# Calibration is excluded if the first share of a matrix is over a step off, and no column is
# spared. A column may be if under the second share of its sample is over half a step off. With more
# than the third share of such columns, one is. Otherwise each is read whole, and held to the last.
STRAY_SHARE, SPARED_SHARE, MOST_SPARED, OVERSHOOT_SHARE = 0.001, 0.03, 0.125, 0.002
# Such a matrix is reported from this multiple of rounding's error. Int8 that was made from a
# fine-tune 1% away has 1.6, from one 3% away 4, and from 5 bits 5.7.
COARSE = 1.25
# Any matrix fails if even this share of its columns, the best, has this multiple. GPTQ's have 1.3.
FINEST_SHARE, COARSE_THROUGHOUT = 0.05, 2.0
# The share of a typical group's squared error that its mean explains, under wrong zero points.
OFFSET_SHARE = 0.6
# The shift in a matrix's gain that is a fault: the largest of the first, the second times its
# relative error, and the third times that squared. Weights that round to zero lower the gain, most
# in 3-bit GPTQ: by 0.017, with an error of 0.34. In a sketch, AutoRound's clipping takes off 0.036.
NEAREST_GAIN_SHIFT, CALIBRATED_GAIN_SHIFT = (0.01, 0.0, 1.5), (0.03, 0.5, 1.5)
# RTN's limit stops at this until the squared error, the most that zeros take off, passes it.
MOST_NEAREST_GAIN_SHIFT = 0.04
# The RMS, in steps, from which weights can't all have rounded to zero.
WELL_ABOVE_STEP = 1.0
# An input is idle if the norm or the row that gives it is under this share of the typical one.
SILENT_INPUT = 0.01
# So many neighbouring columns are not all ruined by GPTQ, or all idle, by chance.
COLUMN_RUN = 16
# A calibrated part is lost if its gain shifts by the first, by the second in standard errors, or if
# its error is the third times its size. GPTQ left 3.6 in a row that writes massive activations.
LOST_SHIFT, STANDARD_ERRORS, WILD = 0.5, 7.0, 16.0
# A row is looked at closely if it, or one of its cells, has this multiple of the typical error.
SUSPECT_ROW, SUSPECT_CELL = 1.7, 3.0
# The multiple that a lost row must have. Then, beside the rest of its row, that of a cell which is
# a clean multiple of the reference's, and of any other lost cell.
LOUD_ROW, LOUD_MULTIPLE, LOUD_CELL = 4.0, 3.0, 8.0
# The shift in gain from which a row counts as rescaled, and a column.
RESCALED_SHIFT, RESCALED_COLUMN_SHIFT = 0.15, 0.25
# The share of its squared error that the gain may leave: for a row or a column, and for a cell.
ROW_MULTIPLE_LEAVES, CELL_MULTIPLE_LEAVES = 0.35, 0.12
# With this share of its rows or columns rescaled, it is the matrix that is.
RESCALED_SHARE = 0.05
# Weights are called a multiple of others if that leaves no more than this share of them.
MULTIPLE_WITHIN = 0.4
# A matrix is in the reference's basis if its typical row has this cosine. 3-bit GPTQ has over 0.9.
ALIGNED_COSINE = 0.6
# A squared error, or a share of one, under which a frame is certainly the right one.
CLOSE_MISFIT = 0.25
# A norm is taken to be a matrix's if it leaves the first share of the squared angle to the
# reference's. A matrix was left out of that smoothing if doing without it leaves the second.
CLOSER_ANGLE, UNCOMPENSATED_SHARE = 0.98, 0.5
# Two projections are a smoothed pair if one undoes this share of what moved in the other. Rows
# must have moved by over so many standard errors: this share of them, or one by the last.
FOLLOWED_SHARE, MOVED_ERRORS, MOVED_SHARE, MOVED_FAR = 0.75, 4.0, 0.02, 0.1
# With this share of a writer's columns moved, the pair is fitted before either is measured.
SMOOTHED_SHARE = 0.1
# The log of the ratio within which two matrices' typical rows have the same size.
SAME_SIZE = 0.15
# The share of zeros in each row of a pruned matrix.
PRUNED_ZEROS = 0.4
# One element of a vector, against its own size or the vector's RMS.
ELEMENT_CHANGE = 0.25

# The same from a recording's sketches. The variance that slack adds, as a share of its square.
SLACK_VARIANCE = 0.05
# In multiples of rounding's error: the typical line of a matrix that was rounded to nearest (tuned
# AutoRound has 1.2 or more), the most that nearly all of its lines have, and a stray one.
SKETCHED_NEAREST, SKETCHED_LOUD, SKETCHED_STRAY = 1.15, 3.0, 8.0
# A chi-square that chance does not reach in a billion lines, with room for heavy tails.
SKETCHED_CHANCE = 128.0
# A line's norm over the reference's: less than clipping leaves, and more than rounding gives.
SKETCHED_SHRUNK, SKETCHED_REPLACED = 0.3, 1.1
# `COARSE_THROUGHOUT` and `RESCALED_SHARE`, which a few sums blur. The second limit is for experts,
# which have fewer. GPTQ reads 1.7 in SmolLM2, and 2.0 in Granite's experts.
SKETCHED_COARSE, SKETCHED_RESCALED_SHARE = (2.5, 4.0), 0.2
# A gain from two norms is taken to be no surer than a fit to so many weights.
SKETCHED_GAIN_LENGTH = 256

# Static scales, by their error on the reference's activations. Clipping warns and fails from these
# for the mean token, and warns from the last over all tokens at once, as when a massive activation
# is cut off. Healthy FP8 exports of SmolLM2 have 0.002 and 0.11; a 64th of a k_scale has 0.93.
SCALE_CLIPPING, POOLED_CLIPPING = (0.1, 0.3), 0.75
# Rounding warns and fails from these, if it is also this multiple of what a fitting scale costs.
SCALE_ROUNDING, ROUNDING_OVER_FITTED = (0.15, 0.5), 4.0

# Lint. A module is dead if over this share of its scales are zero.
DEAD_SCALES = 0.5
# A group's largest weight is typically 0.01 to 1. An inverted global scale makes it 1e6 or more.
LARGEST_TYPICAL_WEIGHT = 1e3
# No one weight is over that, and also this many times the typical group's largest.
PEAK_OVER_TYPICAL = 1e4
# Smoothing moves a module's weights by up to about 10 times against the same one in other layers.
ABOVE_ITS_LIKE, BELOW_ITS_LIKE = 50.0, 1e-3
FEWEST_ALIKE = 4
# Where a static scale clips activations that are of the order of 1, or rounds them all to zero.
INPUT_LIMITS = (1e-3, 1e6)
LEAST_KEY_LIMIT = 1.0
# Global scales: closer than the first is rounding, and the second is about FP4's own error.
EQUAL_SCALES, FAR_SCALES = 1.01, 1.1
# Rounded weights bunch in the middle of their range, and at both ends if the sign bit is flipped.
EACH_TAIL, BOTH_TAILS = 0.2, 0.7
FEWEST_CODES = 1024
# Rounding between bfloat16 and float16 changes a tensor by under 0.4%.
TENSOR_DRIFT = 0.01
# Above this, nobody serves the model on one GPU.
ONE_GPU_BYTES = 80 * 10**9

# A module restored from the reference has outputs within this error, or is not in QUANT's basis.
RESTORED_ERROR = 0.06

# The share of layers that the ignore list proposes to keep in 16 bits.
IGNORED_SHARE = 0.1
