"""Admission, ordering and retry budgets. No I/O."""
