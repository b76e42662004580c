"""Every label, annotation and finalizer that poolkeeper reads or writes."""

GROUP = "poolkeeper.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
POOL_KIND = "ElasticPool"
JOB_KIND = "ArrayJob"
QUOTA_KIND = "BatchQuota"
USAGE_KIND = "BatchUsage"
PLURALS = {POOL_KIND: "elasticpools", JOB_KIND: "arrayjobs", QUOTA_KIND: "batchquotas", USAGE_KIND: "batchusages"}
# The kinds that people write. The operator alone writes BatchUsages.
WATCHED_KINDS = (QUOTA_KIND, POOL_KIND, JOB_KIND)

# The pattern of a label's value, if that isn't empty. The name in a label's key has the same pattern.
LABEL_VALUE = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"

FINALIZER = f"{GROUP}/cleanup"
# Annotation on a job: the Kubernetes user who created it.
OWNER_ANNOTATION = f"{GROUP}/owner"
# Label on the jobs of one run of a workflow.
RUN_LABEL = f"{GROUP}/run"
# Label, "true": tasks may see this Secret, or act as this ServiceAccount.
TASK_ENV_LABEL = f"{GROUP}/task-env"
# Label on the ConfigMaps and pods that belong to a job.
JOB_UID_LABEL = f"{GROUP}/job-uid"
# Label on the ConfigMaps that `poolkeeper submit` made, and may replace.
SUBMITTED_LABEL = f"{GROUP}/submitted"
# Label on a job that was submitted as an sbatch script: the number that its tasks get as SLURM_ARRAY_JOB_ID.
SLURM_JOB_ID_LABEL = f"{GROUP}/slurm-job-id"
# Labels on such a job: its --job-name, and a digest of the script's path and the folder that it was submitted from.
SLURM_JOB_NAME_LABEL = f"{GROUP}/slurm-job-name"
SLURM_SCRIPT_LABEL = f"{GROUP}/slurm-script"
# Annotation, "true": remove a deleted object's finalizer without cleaning up after the object.
ABANDON_ANNOTATION = f"{GROUP}/abandon"
# On a task's pod: labels with its job's name, its index and its pool's name, each cut to a label's length.
JOB_LABEL = f"{GROUP}/job"
INDEX_LABEL = f"{GROUP}/index"
POOL_LABEL = f"{GROUP}/pool"
# Annotation on a task's pod: the TrySpec, which says what the try was given.
TRY_ANNOTATION = f"{GROUP}/try"
# Annotation on a task's pod: the try ran past its timeout.
TIMED_OUT_ANNOTATION = f"{GROUP}/timed-out"
