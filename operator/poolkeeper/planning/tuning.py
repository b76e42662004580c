"""The numbers by which the planner weighs time against money.

"Off" is what happens when a number is given the value at which it has no effect. It is measured by
`python -m benchmarks.ablation`, which docs/benchmarks.md describes. Cost is a share of the all-dedicated cost.
"""

# --- When dedicated nodes are bought

# Buying begins once a deadline needs this share of the pace that dedicated nodes can give, so that the job keeps a
# steady pace and can use spot when it returns. Off: a job in one Azure pool costs 0.02 more.
START_BUYING_AT = 0.88
# Buying stops when the needed pace falls below this share, so that a job which has caught up waits for spot again.
# Off: four jobs on Google cost 0.05 more.
STOP_BUYING_AT = 0.6
# A shortage counts as brief until it has lasted this share of a task's time. During a brief shortage, doubt about
# the run times buys no nodes. Off: long tasks cost 0.06 more, and one more run is late.
BRIEF_SHORTAGE = 0.25

# --- Learning how long tasks take

# Waiting for spot is safe only if the work is known. So a job runs a sample once this share of its time has passed.
# Off, so that the sample runs at once: one more run is late.
SAMPLE_AFTER = 0.03
# The sample keeps this share of the job's nodes working. Off: two more runs are late, one by 60 %.
SAMPLE_NODES = 0.125
# The sample lasts until this many tasks have finished, and the standard error of their mean is this share of it.
# Both off: no change on the first half of the traces. On the second, one run with rnaseq's times is late by 37 %.
SAMPLE_TASKS = 8
SAMPLE_PRECISION = 0.12
# `expectedTaskDuration` fades out over this many finished tasks.
GUESS_WEIGHT = 3
# Neighbours in the sample must be this many standard errors more alike than chance makes them, to show a trend.
# Off: with short tasks first, 3 of 11 runs are late instead of none.
TREND_EVIDENCE = 2.5

# --- Coefficients of variation that are assumed while few tasks have finished.

# For a forecast that rests on `expectedTaskDuration`.
EARLY_VARIATION = 0.125
# For a cautious plan, until a task has finished.
UNSEEN_VARIATION = 0.25
# For a job that gives no guess. A few tasks may be alike by chance, so one more is also taken to have varied so much.
# Off: single cases change by up to 0.04 either way, and the mean not at all.
CAUTIOUS_VARIATION = 0.6

# --- Caution

# Covering a shortage costs little if it proves needless. So it is planned with this many standard errors added to the
# mean run time. Off: one more run is late, for 0.01 less.
COVER_STANDARD_ERRORS = 1.5
# The chance that the slowest task takes longer than the plan for a shortage allows. At 0.25: two more runs are late.
COVER_RISK = 0.05
# Leaving spot is dear. So that plan lets the slowest task outdo those seen by at most this many times their run time,
# and by less as more finish. Off: skewed run times cost 0.08 to 0.14 more, and one run fewer is late.
LEAVE_SPOT_TAIL_MARGIN = 6
# First estimates run high. So that plan lowers the mean as if this many more tasks had taken no time.
# Off: 0.01 more, and 0.03 with long tasks.
LEAVE_SPOT_DISCOUNT = 4
# A preemption may cost this share of the slowest task's run time. Off: one more run is late, for 0.01 less.
PREEMPTION_LOSS_SHARE = 0.4
# However long a task has run, the cap and the forecast expect it to take this many times as long. Off: no change,
# since no measured job has a cap.
OVERDUE_FACTOR = 1.25

# --- Spot

# Spot's share of the dedicated price, where a pool has no prices.
USUAL_SPOT_PRICE = 0.3
# How long a spot node is taken to last until losses say otherwise. This counts as one loss in every slot.
USUAL_SPOT_LIFE = 3 * 3600.0
# Long tasks on spot may lose this share of the job's all-dedicated cost. Off: no change on the recorded traces. It is
# for spot nodes that never outlast a task.
MOST_AT_STAKE = 0.07
# Each time that spot gives all that was asked, it is asked for this many times as much. Off: no change in cost with
# `ForDeadlines`, but dedicated nodes then leave one at a time when spot returns.
SPOT_GROWTH = 4

# --- Several pools

# Running work moves only to spot that costs less than this share of its price, since a move takes a boot.
# Off: 0.01 more.
WORTH_A_MOVE = 0.85
# While no slot is free, a pool that was short is tried again after this many boot times. Off: 0.01 more.
RETRY_BOOTS = 5
# Losses change the order of pools in steps of this share of the price, so that the job's list breaks near ties.
# Off: up to 0.01 more.
WASTE_STEP = 0.05
