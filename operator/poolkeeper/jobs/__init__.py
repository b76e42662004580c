"""A job's ledger and the rules that change it: admission, retries, dependencies, reruns, sheets and cost. No I/O."""
