"""The backend for Google Cloud Batch.

Google has no pools: each Batch job brings its own VMs, and can't be changed once it is created. So a job runs as a
series of Batch jobs, called waves. Start with `backend.py`. `budget.py` plans the waves, and `job_runner.py` runs them.
"""
