"""A GA4GH TES server, which gathers the tasks of workflow engines into ArrayJobs."""
