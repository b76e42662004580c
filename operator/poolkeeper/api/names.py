"""Every label, annotation and finalizer that poolkeeper reads or writes."""

GROUP = "poolkeeper.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
POOL_KIND = "ElasticPool"
JOB_KIND = "ArrayJob"
PLURALS = {POOL_KIND: "elasticpools", JOB_KIND: "arrayjobs"}

FINALIZER = f"{GROUP}/cleanup"
# Label, "true": tasks may see this Secret, or act as this ServiceAccount.
TASK_ENV_LABEL = f"{GROUP}/task-env"
# Label on the ConfigMaps and pods that belong to a job.
JOB_UID_LABEL = f"{GROUP}/job-uid"
# Label on the ConfigMaps that `poolkeeper submit` made, and may replace.
SUBMITTED_LABEL = f"{GROUP}/submitted"
# Annotation, "true": let a deleted object go without cleaning up after it.
ABANDON_ANNOTATION = f"{GROUP}/abandon"
# On a task's pod: labels with its job's name, its index and its pool's name, each cut to a label's length.
JOB_LABEL, INDEX_LABEL, POOL_LABEL = f"{GROUP}/job", f"{GROUP}/index", f"{GROUP}/pool"
# Annotations there: what the try was given, and that it ran past its timeout.
TRY_ANNOTATION, TIMED_OUT_ANNOTATION = f"{GROUP}/try", f"{GROUP}/timed-out"
