"""The numbers by which the planner weighs time against money. `make bench-cost` shows what a change does."""

# --- When dedicated nodes are bought

# Buying begins once the pace that a deadline needs is this share of what dedicated nodes can give.
START_BUYING_AT = 0.88
# It stops when the pace falls below this share, so that a job which has caught up waits for spot again.
STOP_BUYING_AT = 0.6
# This share of a job's time is kept for what the plan overlooks.
SPARE_TIME = 0.005
# A shortage counts as brief until it has lasted this share of a task's time. Doubt alone buys nothing in a brief one.
BRIEF_SHORTAGE = 0.25

# --- Learning how long tasks take

# Waiting for spot is safe only if the work is known. So after this share of the time,
SAMPLE_AFTER = 0.03
# this share of the job's nodes is kept working,
SAMPLE_NODES = 0.125
# until so many tasks have finished,
SAMPLE_TASKS = 8
# and until the standard error of their mean is this share of it.
SAMPLE_PRECISION = 0.12
# The user's guess fades out over this many finished tasks.
GUESS_WEIGHT = 3
# Until then, the standard deviation of the run times is taken to be this share of their mean.
EARLY_VARIATION = 0.125
# The same with no guess.
BLIND_VARIATION = 0.5
# A few tasks may be alike by chance. It is as if one more had shown this variation.
FEARED_VARIATION = 0.6
# The variation that a cautious plan assumes until a task has finished.
UNSEEN_VARIATION = 0.25
# Neighbours in the sample must be this many standard errors more alike than chance makes them, to show a trend.
TREND_EVIDENCE = 2.5

# --- Caution

# To cover a shortage costs little if it proves needless. So that is planned with this many standard errors added
COVER_STANDARD_ERRORS = 1.5
# to the mean time, and with this chance that the slowest task takes longer than is allowed for.
COVER_RISK = 0.05
# To leave spot is dear, so that is planned with this chance,
LEAVE_SPOT_RISK = 0.25
# with a slowest task that outdoes those seen by this many times their time, after one task,
LEAVE_SPOT_SURPRISE = 6
# and with a mean that is lowered as if so many more tasks had taken no time, since first estimates run high.
LEAVE_SPOT_DISCOUNT = 4
# Beyond this standard error it is cheaper to learn from a few nodes than to plan for the worst.
MOST_ERROR = 0.5
# However long a task has run, it may take this many times as long.
OVERDUE_FACTOR = 1.25
# A preemption may cost this share of the slowest task.
SHARE_AT_STAKE = 0.4

# --- Spot

# Spot's share of the dedicated price, where a pool has no prices.
USUAL_SPOT_PRICE = 0.3
# How long a spot node is taken to last until losses say otherwise. This counts as one loss in every slot.
USUAL_SPOT_LIFE = 3 * 3600.0
# Long tasks on spot may lose this share of the job's all-dedicated cost.
MOST_AT_STAKE = 0.07
# Each time that spot gives all that was asked, it is asked for this many times as much.
SPOT_GROWTH = 4
# Spot must have been back for this many boot times before dedicated nodes go.
HANDOVER_BOOTS = 0.5

# --- Several pools

# Work that runs well moves only to spot that costs less than this share, since a move takes a boot.
WORTH_A_MOVE = 0.85
# While no slot is free, a source that was short is tried again after this many boot times.
RETRY_BOOTS = 5
# Losses change the order of pools only in steps of this share of the price, so that the list breaks near ties.
WASTE_STEP = 0.05

# --- Google

# From the end of a wave until the next works, in boot times.
WAVE_BOOTS = 1.25
